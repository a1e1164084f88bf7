// The C ABI's operators.
#include <algorithm>

#include "api/boundary.h"
#include "core/binding.h"
#include "core/lookup.h"
#include "matmul/step.h"
#include "targets/cpu/target.h"
#include "targets/cuda/target.h"

using namespace precast;

static_assert(PRECAST_MOST_OPERANDS == kMaxOperands && PRECAST_MOST_SCALARS == kMaxScalars &&
              PRECAST_MOST_AXES == kMaxOperandAxes);

struct precast_operator {
  precast_operator(const precast_pack& source, const Operator& row, const Device& device,
                   const GivenSizes& sizes, const BindingOptions& options)
      : source(source),
        row(row),
        is_on_cpu(device.ordinal == PRECAST_CPU),
        binding(source.pack, row, device, sizes, options, matmul_loader(source.pack, device)) {}

  const precast_pack source;  // which keeps the row alive
  const Operator& row;
  const bool is_on_cpu;
  const Binding binding;
};

namespace {

const Device& device_of(const precast_operator_desc& desc) {
  if (desc.device == PRECAST_CPU) return cpu::device();
  return cuda::device(static_cast<int>(std::clamp<int64_t>(desc.device, INT32_MIN, INT32_MAX)));
}

GivenAttributes attributes_of(const precast_operator_desc& desc) {
  GivenAttributes given;
  for (size_t index = 0; index < desc.attribute_count; ++index) {
    const auto [name, value] = (&required(desc.attributes, "desc->attributes"))[index];
    given.emplace_back(&required(name, "an attribute's name"),
                       &required(value, "an attribute's value"));
  }
  return given;
}

GivenSizes sizes_of(const precast_operator_desc& desc) {
  GivenSizes given;
  for (size_t index = 0; index < desc.size_count; ++index) {
    const auto [name, value] = (&required(desc.sizes, "desc->sizes"))[index];
    given.emplace_back(&required(name, "a size's name"), value);
  }
  return given;
}

void report(const Binding::Decision& made, precast_private_decision& decision) {
  decision.variant = made.variant;
  decision.origin = made.origin;
  decision.record = made.record ? static_cast<int64_t>(*made.record) : -1;
  decision.workspace_bytes = made.workspace_bytes;
}

void report_outputs(const Interface& interface, const Call& call,
                    precast_private_decision& decision) {
  for (size_t index = 0; index < interface.operands.size(); ++index) {
    const Operand& operand = interface.operands[index];
    if (operand.role != Operand::Role::kOutput) continue;
    auto& output = decision.outputs[index];
    output.dtype = operand.dtype;
    output.ndim = static_cast<int32_t>(operand.shape.size());
    std::copy_n(call.shapes[index], output.ndim, output.shape);
  }
}

}  // namespace

precast_status precast_operator_bind(const precast_pack* pack, const precast_operator_desc* given,
                                     precast_operator** bound) {
  return guarded([&] {
    precast_operator*& result = required(bound, "bound");
    const precast_pack& source = required(pack, "pack");
    const precast_operator_desc desc = versioned(given, "desc");
    const std::string name = &required(desc.name, "desc->name");
    const Device& device = device_of(desc);
    const Operator& row =
        find_operator(*source.pack, *source.operators, name, attributes_of(desc), device);
    result = new precast_operator(source, row, device, sizes_of(desc), {});
  });
}

void precast_operator_destroy(precast_operator* bound) { delete bound; }

precast_status precast_operator_workspace_bytes(const precast_operator* bound,
                                                const precast_operator_args* given, size_t* bytes) {
  return guarded([&] {
    const Binding& binding = required(bound, "bound").binding;
    const precast_operator_args args = versioned(given, "args");
    const Call call(binding.interface(), args, Call::Purpose::kQuery);
    required(bytes, "bytes") = call.is_empty ? 0 : binding.decide(call).workspace_bytes;
  });
}

precast_status precast_operator_run(const precast_operator* bound,
                                    const precast_operator_args* given) {
  return guarded([&] {
    const Binding& binding = required(bound, "bound").binding;
    const precast_operator_args args = versioned(given, "args");
    if (bound->is_on_cpu && args.stream) {
      fail(PRECAST_INPUT_ERROR, "an operator on the CPU takes no stream: set args->stream to NULL");
    }
    binding.run(args);
  });
}

precast_status precast_private_run_on_cpu(const precast_operator* bound,
                                          const precast_operator_args* args) {
  return guarded([&] {
    if (!bound->is_on_cpu) fail(PRECAST_INTERNAL_ERROR, "the operator is bound to a GPU");
    // Python checks the calls of the built-in operators, and finds overlaps more exactly.
    bound->binding.run_and_wait(*args, bound->row.signature.name.front() != '_');
  });
}

precast_status precast_private_bind(const precast_pack* pack, const precast_operator_desc* desc,
                                    const precast_private_binding* how, precast_operator** bound) {
  return guarded([&] {
    BindingOptions options;
    if (how->pinned >= 0) options.pinned = how->pinned;
    options.offers_prepared = how->offers_prepared;
    options.is_flat = how->is_flat;
    const Operator& row = pack->operators->at(how->row);
    const Device& device = device_of(*desc);
    if (device.ordinal == PRECAST_CPU && !device.runs(row.architecture)) {
      fail(PRECAST_UNSUPPORTED_ERROR, "this processor cannot run kernels for ",
           row.architecture.name, ": use those for ", device.architecture);
    }
    for (size_t index = 0; index < how->winner_count; ++index) {
      const auto [first, variant] = how->winners[index];
      const std::vector<int64_t> sizes(first, first + row.signature.sizes.size());
      options.tuned.push_back({device.name, device.processors, sizes, variant, true});
    }
    options.failed.insert(how->failed, how->failed + how->failed_count);
    *bound = new precast_operator(*pack, row, device, sizes_of(*desc), options);
  });
}

precast_status precast_private_decide(const precast_operator* bound,
                                      const precast_operator_args* args,
                                      precast_private_decision* decision) {
  return guarded([&] {
    const Binding& binding = bound->binding;
    decision->is_empty = false;
    if (!args) return report(binding.decide(), *decision);
    const Call call(binding.interface(), *args, Call::Purpose::kQuery);
    report_outputs(binding.interface(), call, *decision);
    decision->is_empty = call.is_empty;
    decision->workspace_bytes = 0;
    if (!call.is_empty) report(binding.decide(call), *decision);
  });
}
