// Mutates a model file, and loads and runs each result. It is built with sanitizers.
// Usage: fuzz_model SEED_FILE RANDOM_SEED ROUNDS
// It prints how many inputs ran, and how many were refused.
#include <deque>
#include <fstream>

#include "mutation.h"

// One translation unit compiles in half the time.
#include "core/binding.cc"
#include "core/call.cc"
#include "core/expression.cc"
#include "core/family.cc"
#include "core/interface.cc"
#include "core/kernel.cc"
#include "core/lookup.cc"
#include "core/operator.cc"
#include "core/pack.cc"
#include "core/selection.cc"
#include "core/signature.cc"
#include "core/steps.cc"
#include "core/tensor.cc"
#include "model/bound_call.cc"
#include "model/file.cc"
#include "model/index.cc"
#include "model/ports.cc"
#include "model/stage.cc"
#include "model/weights.cc"

extern "C" const char precast_built_in_pack[1] = {}, precast_built_in_pack_end[1] = {};

namespace {

using namespace precast;

constexpr int64_t kMostBytes = 1 << 20;

// The sanitizer could not see into a kernel, so none runs.
class NoKernel final : public Function {
 public:
  void launch(const Values&, Start, void*) const override {}
  void leave_room() const override {}
  int64_t usable_processors(const Values&) const override { return 1; }
};

class SmallCpu final : public Device {
 public:
  SmallCpu() : Device({PRECAST_CPU, "the CPU", "", "avx2", 2, 2, 1, 0, 0, false, ""}) {}

  std::string obstacle(const Kernel&, const Values&) const override { return {}; }
  const Function& load(const std::shared_ptr<const Pack>& pack, const Kernel&) const override {
    pack_ = pack;  // so that the next file finds it, as with loaded kernels
    return function_;
  }
  int64_t allocate(size_t bytes) const override {
    if (bytes > kMostBytes) throw std::bad_alloc();
    return address_of(std::malloc(bytes));
  }
  void free(int64_t address) const override { std::free(reinterpret_cast<void*>(address)); }
  void copy(int64_t, int64_t, size_t, Direction, void*) const override {}
  void fill(int64_t, uint8_t, size_t, void*) const override {}
  std::vector<uint8_t> read(int64_t from, size_t bytes, void*) const override {
    const auto* first = reinterpret_cast<const uint8_t*>(from);
    return {first, first + bytes};
  }
  bool is_capturing(void*) const override { return false; }

 private:
  bool enter() const override { return false; }
  void leave() const override {}

  NoKernel function_;
  mutable std::shared_ptr<const Pack> pack_;
};

const SmallCpu device;

// Goes from some sizes to the inputs' shapes, and then back as a call does.
model::Sizes random_sizes(const model::Index& index) {
  model::Sizes sizes{};
  for (size_t slot = 0; slot < index.dimensions.size(); ++slot) sizes[slot] = 1 + below(40);
  std::deque<std::vector<int64_t>> shapes;
  std::vector<precast_tensor> inputs;
  for (size_t at = 0; at < index.input_count; ++at) {
    const std::vector<int64_t>& shape = shapes.emplace_back(index.ports[at].shape_at(sizes));
    const auto rank = static_cast<int32_t>(shape.size());
    inputs.push_back({nullptr, shape.data(), nullptr, rank, index.ports[at].dtype});
  }
  return model::sizes_of(index, inputs.data(), inputs.size());
}

void load_and_run(const std::string& path) {
  const model::File file(path);
  const model::Index& index = file.contents()->index;
  std::deque<model::LoadedStage> stages;
  for (const model::Stage& stage : index.stages) {
    stages.emplace_back(file, stage, stage.programs.front(), model::Site{device, device, {}});
  }
  const model::Sizes sizes = random_sizes(index);
  std::deque<model::Allocation> arrays;
  std::vector<int64_t> ports;
  file.contents()->examine([&] {
    for (const model::Port& port : index.ports) {
      ports.push_back(arrays.emplace_back(device, port.bytes(sizes)).address());
    }
  });
  for (const model::LoadedStage& stage : stages) {
    const auto script = stage.script(sizes);
    const int64_t bytes = script->workspace_bytes();
    script->run(ports.data(), arrays.emplace_back(device, bytes).address(), nullptr);
  }
}

bool accepts(const std::string& bytes) try {
  load_and_run(as_file(bytes));
  return true;
} catch (const Error& error) {
  const bool is_named = std::strstr(error.what(), "/proc/self/fd/");
  expect(is_named || error.status == PRECAST_INPUT_ERROR, "an error names the file");
  return false;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace

int main(int count, char** arguments) {
  expect(count == 4, "three arguments");
  std::ifstream file(arguments[1], std::ios::binary);
  const std::string seed(std::istreambuf_iterator<char>(file), {});
  expect(accepts(seed), "a valid seed");
  generator.seed(std::stoull(arguments[2]));
  const size_t rounds = std::stoull(arguments[3]);
  // The pack is most of the file, and has a fuzzer of its own.
  const size_t index_end = kHeaderBytes + integer_at(seed, kSizeAt);
  size_t accepted = 0;
  for (size_t round = 0; round < rounds; ++round) {
    const size_t end = below(16) ? index_end : seed.size();
    accepted += accepts(mutated(seed.substr(0, end)) + seed.substr(end));
  }
  std::printf("%zu %zu\n", accepted, rounds - accepted);
}
