// The C ABI's models.
#include <algorithm>
#include <deque>

#include "api/boundary.h"
#include "matmul/step.h"
#include "matmul/variables.h"
#include "model/ports.h"
#include "model/stage.h"
#include "targets/cpu/target.h"
#include "targets/cuda/target.h"

using namespace precast;
using model::Index;
using model::Sizes;

struct precast_model {
  precast_model(const model::File& file, int64_t device, int cpu_capability);

  const Index& index() const { return contents->index; }

  const std::shared_ptr<const model::Contents> contents;
  std::deque<model::LoadedStage> stages;
  precast_model_info info;

 private:
  void describe();

  // What `info` points to.
  std::vector<precast_model_array> arrays_;
  std::vector<precast_model_dimension> dimensions_;
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<std::vector<const char*>> axes_;
};

namespace {

// On a GPU, a split model's other stages still run on the CPU.
void check_device(const model::Contents& contents, bool is_cpu) {
  const std::vector<model::Stage>& stages = contents.index.stages;
  const auto runs_there = [&](const model::Stage& stage) { return stage.program_for(is_cpu); };
  if (is_cpu && !std::all_of(stages.begin(), stages.end(), runs_there)) {
    fail(PRECAST_UNSUPPORTED_ERROR, contents.label, " needs a GPU: load it on one, or compile it ",
         stages.size() > 1 ? "without --split and " : "", "with --architecture cpu");
  }
  if (!std::any_of(stages.begin(), stages.end(), runs_there)) {
    fail(PRECAST_UNSUPPORTED_ERROR, contents.label, " was compiled only for the CPU: load it ",
         "there, or compile it with your GPU's --architecture, such as sm_90a");
  }
}

model::Site site_on(const Device& device, const model::Contents& contents) {
  DeviceFacts facts = device;
  facts.advice = "compile the model with this device's --architecture";
  return {device, facts, matmul_loader(contents.pack, device)};
}

Sizes sizes_from(const Index& index, const int64_t* values) {
  Sizes sizes{};
  std::copy_n(values, index.dimensions.size(), sizes.begin());
  return sizes;
}

void run(const model::LoadedStage& stage, const model::Script& script, const int64_t* ports,
         void* workspace, size_t workspace_bytes, void* stream) {
  if (!workspace || workspace_bytes < static_cast<uint64_t>(script.workspace_bytes())) {
    fail(PRECAST_INPUT_ERROR, "the workspace has ", workspace ? workspace_bytes : 0,
         " bytes: pass ", script.workspace_bytes(), ", which precast_model_workspace_bytes gives");
  }
  const Device::Guard guard(stage.device());
  script.run(ports, address_of(workspace), stream);
}

}  // namespace

precast_model::precast_model(const model::File& file, int64_t device, int cpu_capability)
    : contents(file.contents()) {
  check_variables(*contents->pack);
  check_device(*contents, device == PRECAST_CPU);
  for (const model::Stage& stage : index().stages) {
    const bool is_cpu = device == PRECAST_CPU || !stage.program_for(false);
    const auto ordinal = static_cast<int>(std::clamp<int64_t>(device, INT32_MIN, INT32_MAX));
    model::Site site = site_on(is_cpu ? cpu::device() : cuda::device(ordinal), *contents);
    if (is_cpu) site.facts.capability = std::min(site.facts.capability, cpu_capability);
    stages.emplace_back(file, stage, *stage.program_for(is_cpu), site);
  }
  describe();
}

void precast_model::describe() {
  for (const model::Port& port : index().ports) {
    std::vector<int64_t>& shape = shapes_.emplace_back();
    std::vector<const char*>& axes = axes_.emplace_back();
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      const bool is_fixed = port.shape[axis].reads_only([](size_t) { return false; });
      shape.push_back(is_fixed ? port.shape[axis]({}) : -1);
      axes.push_back(port.axes[axis].c_str());
    }
    const auto rank = static_cast<int32_t>(shape.size());
    arrays_.push_back({port.name.c_str(), shape.data(), axes.data(), rank, port.dtype});
  }
  for (const model::Dimension& item : index().dimensions) {
    dimensions_.push_back({item.name.c_str(), item.least, item.most});
  }
  info = {};
  info.inputs = arrays_.data();
  info.input_count = index().input_count;
  info.outputs = arrays_.data() + index().input_count;
  info.output_count = index().output_count;
  info.dimensions = dimensions_.data();
  info.dimension_count = dimensions_.size();
  for (const model::LoadedStage& stage : stages) info.weight_bytes += stage.weight_bytes();
}

precast_status precast_model_open(const char* path, int64_t device, precast_model** model) {
  return guarded([&] {
    precast_model*& result = required(model, "model");
    const model::File file(&required(path, "path"));
    if (file.contents()->index.stages.size() > 1) {
      fail(PRECAST_UNSUPPORTED_ERROR, file.contents()->label,
           " has stages, which only Python runs: compile it without --split");
    }
    result = new precast_model(file, device, INT32_MAX);
  });
}

void precast_model_close(precast_model* model) { delete model; }

const precast_model_info* precast_model_describe(const precast_model* model) {
  return model ? &model->info : nullptr;
}

precast_status precast_model_output_shape(const precast_model* model,
                                          const precast_model_args* given, size_t output,
                                          int64_t* shape) {
  return guarded([&] {
    const Index& index = required(model, "model").index();
    const precast_model_args args = versioned(given, "args");
    if (output >= index.output_count) {
      fail(PRECAST_INPUT_ERROR, "there is no output ", output, ": pass a number below ",
           index.output_count);
    }
    const Sizes sizes = model::sizes_of(index, args.inputs, args.input_count);
    const std::vector<int64_t> found = index.ports[index.input_count + output].shape_at(sizes);
    std::copy(found.begin(), found.end(), &required(shape, "shape"));
  });
}

precast_status precast_model_workspace_bytes(const precast_model* model,
                                             const precast_model_args* given, size_t* bytes) {
  return guarded([&] {
    const Index& index = required(model, "model").index();
    const precast_model_args args = versioned(given, "args");
    const Sizes sizes = model::sizes_of(index, args.inputs, args.input_count);
    required(bytes, "bytes") = model->stages.front().script(sizes)->workspace_bytes();
  });
}

precast_status precast_model_run(const precast_model* model, const precast_model_args* given) {
  return guarded([&] {
    const model::LoadedStage& stage = required(model, "model").stages.front();
    const precast_model_args args = versioned(given, "args");
    if (stage.device().ordinal == PRECAST_CPU && args.stream) {
      fail(PRECAST_INPUT_ERROR, "a model on the CPU takes no stream: set args->stream to NULL");
    }
    const Sizes sizes = model::sizes_of(model->index(), args.inputs, args.input_count);
    const std::shared_ptr<const model::Script> script = stage.script(sizes);
    const int64_t start = address_of(args.workspace);
    const int64_t used = std::min<uint64_t>(args.workspace_bytes, script->workspace_bytes());
    std::vector<int64_t> ports =
        model::addresses_of(model->index(), args, sizes, {start, start + used});
    ports.resize(model->index().ports.size());
    run(stage, *script, ports.data(), args.workspace, args.workspace_bytes, args.stream);
  });
}

precast_status precast_private_open_model(const char* path, int64_t device, int cpu_capability,
                                          precast_model** model) {
  return guarded([&] { *model = new precast_model(model::File(path), device, cpu_capability); });
}

precast_private_outline precast_private_outline_model(const precast_model* model) {
  return {model->index().returns.c_str(), model->index().ports.size(), model->stages.size()};
}

precast_private_stage precast_private_describe_stage(const precast_model* model, size_t stage) {
  const auto& [reads, writes, programs] = model->index().stages[stage];
  return {model->stages[stage].device().ordinal, reads.data(), reads.size(), writes.data(),
          writes.size()};
}

precast_status precast_private_size_model(const precast_model* model, const precast_tensor* inputs,
                                          size_t input_count, int64_t* dimensions,
                                          size_t* workspace_bytes) {
  return guarded([&] {
    const Sizes sizes = model::sizes_of(model->index(), inputs, input_count);
    std::copy_n(sizes.begin(), model->index().dimensions.size(), dimensions);
    for (const model::LoadedStage& stage : model->stages) {
      *workspace_bytes++ = stage.script(sizes)->workspace_bytes();
    }
  });
}

precast_status precast_private_run_stage(const precast_model* model, size_t stage,
                                         const int64_t* dimensions, const int64_t* ports,
                                         void* workspace, size_t workspace_bytes, void* stream) {
  return guarded([&] {
    const model::LoadedStage& loaded = model->stages.at(stage);
    const auto script = loaded.script(sizes_from(model->index(), dimensions));
    run(loaded, *script, ports, workspace, workspace_bytes, stream);
  });
}
