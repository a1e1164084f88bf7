// The CPU as a device, and the launch of a kernel on it.
#include <pthread.h>

#include <cfenv>
#include <cstring>
#include <map>
#include <mutex>
#include <new>

#include "core/address.h"
#include "targets/cpu/image.h"
#include "targets/cpu/processor.h"
#include "targets/cpu/target.h"
#include "targets/cpu/threads.h"

namespace precast::cpu {
namespace {

constexpr int64_t kLineBytes = 64, kLargestGrid = INT32_MAX, kMostSharedBytes = int64_t{1} << 40;

struct Free {
  void operator()(char* memory) const { operator delete(memory, std::align_val_t{kLineBytes}); }
};
using Memory = std::unique_ptr<char, Free>;

Memory allocate_lines(size_t bytes) {
  return Memory(static_cast<char*>(operator new(bytes, std::align_val_t{kLineBytes})));
}

class Launch final : public Job {
 public:
  Launch(Entry entry, const Kernel& kernel, const Values& values)
      : entry_(entry),
        width_(kernel.grid[0](values)),
        shared_bytes_(round_up(kernel.shared_bytes(values), kLineBytes)),
        shared_(allocate_lines(shared_bytes_ * thread_count())) {
    int64_t* slot = arguments_;
    for (const Argument& argument : kernel.arguments) *slot++ = argument.value(values);
  }

  // One thread may round otherwise than another, or flush small numbers to zero. Kernels never do.
  void run(int64_t first_task, int64_t end_task, int seat) const noexcept override {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(FE_DFL_ENV);
    for (int64_t task = first_task; task < end_task; ++task) {
      entry_(arguments_, shared_.get() + seat * shared_bytes_, task % width_, task / width_);
    }
    std::fesetenv(&own);
  }

 private:
  const Entry entry_;
  const int64_t width_, shared_bytes_;
  const Memory shared_;
  int64_t arguments_[kMaxArguments];
};

class CpuFunction final : public Function {
 public:
  CpuFunction(const std::shared_ptr<const Pack>& pack, const Kernel& kernel)
      : pack_(pack), kernel_(kernel) {
    pack->verify(kernel);
    pack->examine([&] { entry_ = load_image(kernel); });
  }

  void launch(const Values& values, Start, void* stream) const override {
    if (const int64_t tasks = kernel_.grid[0](values) * kernel_.grid[1](values); tasks > 0) {
      run_tasks(Launch(entry_, kernel_, values), tasks, reinterpret_cast<Team>(stream));
    }
  }

  void leave_room() const override {}

  int64_t usable_processors(const Values&) const override { return thread_count(); }

 private:
  const std::shared_ptr<const Pack> pack_;
  const Kernel& kernel_;
  Entry entry_;
};

DeviceFacts facts_of_processor() {
  const InstructionSet instructions = instruction_set();
  DeviceFacts facts{};
  facts.ordinal = PRECAST_CPU;
  facts.place = "the CPU";
  facts.name = model_name();
  facts.architecture = instructions.name;
  facts.capability = instructions.capability;
  facts.oldest_capability = instructions.oldest_capability;
  facts.processors = 1;  // No choice of a kernel may depend on the number of threads.
  facts.advice = "build its pack from a catalog whose `architectures` has \"cpu\"";
  return facts;
}

// A fork takes this lock, so that the child does not find it held by a thread that it lacks.
std::mutex loading_mutex;
[[maybe_unused]] const int fork_handler = pthread_atfork(
    [] { loading_mutex.lock(); }, [] { loading_mutex.unlock(); }, [] { loading_mutex.unlock(); });

class CpuDevice final : public Device {
 public:
  CpuDevice() : Device(facts_of_processor()) {}

  std::string obstacle(const Kernel& kernel, const Values& values) const override {
    for (const Expression& size : kernel.grid) {
      if (const int64_t tasks = size(values); tasks < 0 || tasks > kLargestGrid) {
        return joined(kernel.name, " would need ", tasks, " tasks on an axis; split the problem");
      }
    }
    if (const int64_t bytes = kernel.shared_bytes(values); bytes < 0 || bytes > kMostSharedBytes) {
      return joined(kernel.name, " would need ", bytes, " bytes for a task; split the problem");
    }
    return {};
  }

  const Function& load(const std::shared_ptr<const Pack>& pack,
                       const Kernel& kernel) const override {
    const std::lock_guard lock(loading_mutex);
    return functions_.try_emplace(&kernel, pack, kernel).first->second;
  }

  int64_t allocate(size_t bytes) const override {
    return address_of(allocate_lines(bytes).release());
  }

  void free(int64_t address) const override { Free()(reinterpret_cast<char*>(address)); }

  void copy(int64_t to, int64_t from, size_t bytes, Direction, void*) const override {
    std::memmove(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  }

  void fill(int64_t to, uint8_t byte, size_t bytes, void*) const override {
    std::memset(reinterpret_cast<void*>(to), byte, bytes);
  }

  std::vector<uint8_t> read(int64_t from, size_t bytes, void*) const override {
    const auto* first = reinterpret_cast<const uint8_t*>(from);
    return {first, first + bytes};
  }

  bool is_capturing(void*) const override { return false; }

 private:
  bool enter() const override { return false; }
  void leave() const override {}

  mutable std::map<const Kernel*, CpuFunction> functions_;
};

}  // namespace

const Device& device() {
  static const CpuDevice& instance = *new CpuDevice;
  return instance;
}

}  // namespace precast::cpu
