// A GPU's facts, its context, its memory and its streams.
#include <map>
#include <mutex>

#include "core/address.h"
#include "targets/cuda/driver.h"
#include "targets/cuda/graph.h"
#include "targets/cuda/launch.h"
#include "targets/cuda/target.h"

namespace precast::cuda {
namespace {

constexpr int kOldestCapability = 80, kFirstWithDependentLaunch = 90, kFirstUnknown = 130;

// Orin, and Thor under CUDA 12 and under 13. They need machine code of their own.
bool is_jetson(int capability) {
  return capability == 87 || capability == 101 || capability == 110;
}

const char* advice_for(int capability) {
  if (capability < kOldestCapability) return "use a GPU of sm_80 (Ampere) or later";
  if (is_jetson(capability)) return "Precast does not support Jetson modules, so use another GPU";
  if (capability >= kFirstUnknown) return "this GPU is newer than this release, so upgrade precast";
  return "build a wheel, or a pack with `precast-build pack`, from a catalog whose "
         "`architectures` has this GPU's";
}

CUdevice handle_of(int ordinal) {
  if (const int count = device_count(); ordinal < 0 || ordinal >= count) {
    fail(PRECAST_INPUT_ERROR, "there is no device cuda:", ordinal, ", since the driver sees ",
         count, " GPU(s): choose a lower number, or check CUDA_VISIBLE_DEVICES");
  }
  CUdevice handle;
  driver().check(driver().cuDeviceGet(&handle, ordinal), "opening the GPU");
  return handle;
}

CUstream as_stream(void* stream) { return static_cast<CUstream>(stream); }

class CudaDevice final : public Gpu {
 public:
  explicit CudaDevice(int ordinal) : Gpu(device_facts(ordinal)), kernels_(*this) {
    const Driver& api = driver();
    CUresult result = api.cuDevicePrimaryCtxRetain(&context_, handle_of(ordinal));
    if (!result && api.cuCtxGetId) result = api.cuCtxGetId(context_, &context_id_);
    if (result) api.report(result, "creating a CUDA context", kStartUpRemedy);
  }

  // A reset destroys the primary context and its modules. The next one may have the same address.
  bool was_reset() const {
    const Driver& api = driver();
    unsigned long long id = 0;
    return api.cuCtxGetId && (api.cuCtxGetId(context_, &id) || id != context_id_);
  }

  std::string obstacle(const Kernel& kernel, const Values& values) const override {
    return launch_obstacle(kernel, values, *this);
  }

  const Function& load(const std::shared_ptr<const Pack>& pack,
                       const Kernel& kernel) const override {
    return kernels_.load(pack, kernel);
  }

  int64_t allocate(size_t bytes) const override {
    CUdeviceptr address;
    driver().check(PRECAST_LOOK_UP(cuMemAlloc_v2)(&address, bytes), "allocating GPU memory");
    return static_cast<int64_t>(address);
  }

  void free(int64_t address) const override {
    const RelaxedCapture relaxed;  // Python's collector may run during someone's capture.
    driver().check(PRECAST_LOOK_UP(cuMemFree_v2)(address), "freeing GPU memory");
  }

  size_t free_bytes() const override {
    size_t free, total;
    driver().check(PRECAST_LOOK_UP(cuMemGetInfo_v2)(&free, &total), "reading the GPU's memory");
    return free;
  }

  int64_t allocate_pinned(size_t bytes) const override {
    void* address;
    driver().check(PRECAST_LOOK_UP(cuMemHostAlloc)(&address, bytes, 0), "pinning host memory");
    return address_of(address);
  }

  void free_pinned(int64_t address) const override {
    const RelaxedCapture relaxed;
    driver().check(PRECAST_LOOK_UP(cuMemFreeHost)(reinterpret_cast<void*>(address)),
                   "freeing pinned memory");
  }

  void copy(int64_t to, int64_t from, size_t bytes, Direction direction,
            void* stream) const override {
    const Driver& api = driver();
    if (direction == Direction::kWithin) {
      api.check(api.cuMemcpyDtoDAsync_v2(to, from, bytes, as_stream(stream)), "copying on the GPU");
    } else if (direction == Direction::kUpload) {
      const auto* source = reinterpret_cast<const void*>(from);
      api.check(PRECAST_LOOK_UP(cuMemcpyHtoDAsync_v2)(to, source, bytes, as_stream(stream)),
                "copying to the GPU");
    } else {
      auto* target = reinterpret_cast<void*>(to);
      api.check(PRECAST_LOOK_UP(cuMemcpyDtoHAsync_v2)(target, from, bytes, as_stream(stream)),
                "copying from the GPU");
    }
  }

  void fill(int64_t to, uint8_t byte, size_t bytes, void* stream) const override {
    const Driver& api = driver();
    api.check(api.cuMemsetD8Async(to, byte, bytes, as_stream(stream)), "filling GPU memory");
  }

  void* create_stream() const override {
    CUstream stream;
    driver().check(PRECAST_LOOK_UP(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING),
                   "creating a stream");
    return stream;
  }

  std::vector<uint8_t> read(int64_t from, size_t bytes, void* stream) const override {
    const RelaxedCapture relaxed;  // Another thread may be capturing.
    std::vector<uint8_t> found(bytes);
    copy(reinterpret_cast<int64_t>(found.data()), from, bytes, Direction::kDownload, stream);
    synchronize(stream);
    return found;
  }

  bool is_capturing(void* stream) const override {
    CUstreamCaptureStatus status;
    driver().check(PRECAST_LOOK_UP(cuStreamIsCapturing)(as_stream(stream), &status),
                   "asking whether a stream is capturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void synchronize(void* stream) const override {
    driver().check(PRECAST_LOOK_UP(cuStreamSynchronize)(as_stream(stream)), "waiting for the GPU");
  }

  std::unique_ptr<Event> create_event() const override { return cuda::create_event(); }

  std::unique_ptr<Graph> capture(void* stream, const std::function<void()>& launch) const override {
    return capture_graph(stream, launch);
  }

 private:
  bool enter() const override {
    const Driver& api = driver();
    CUcontext current = nullptr;
    api.check(api.cuCtxGetCurrent(&current), "reading the current CUDA context");
    if (current == context_) return false;
    api.check(api.cuCtxPushCurrent_v2(context_), "selecting the GPU");
    return true;
  }

  void leave() const override {
    CUcontext popped;
    driver().cuCtxPopCurrent_v2(&popped);
  }

  CUcontext context_ = nullptr;
  unsigned long long context_id_ = 0;
  mutable LoadedKernels kernels_;
};

}  // namespace

int driver_version() { return driver().version; }

int device_count() {
  int count = 0;
  driver().check(driver().cuDeviceGetCount(&count), "counting GPUs");
  return count;
}

int current_ordinal() {
  CUdevice handle = 0;
  return PRECAST_LOOK_UP(cuCtxGetDevice)(&handle) == CUDA_SUCCESS ? handle : 0;
}

DeviceFacts device_facts(int ordinal) {
  const Driver& api = driver();
  const CUdevice handle = handle_of(ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    api.check(api.cuDeviceGetAttribute(&value, which, handle), "reading the GPU's limits");
    return value;
  };
  char name[256] = {};
  api.check(api.cuDeviceGetName(name, sizeof name - 1, handle), "reading the GPU's name");
  const int first_of_major = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int capability = first_of_major + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);

  DeviceFacts facts;
  facts.ordinal = ordinal;
  facts.place = "cuda:" + std::to_string(ordinal);
  facts.name = name;
  facts.architecture = "sm_" + std::to_string(capability);
  facts.capability = capability;
  facts.oldest_capability = is_jetson(capability) ? capability : first_of_major;
  facts.processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  facts.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  facts.l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  facts.has_dependent_launch = capability >= kFirstWithDependentLaunch;
  facts.advice = advice_for(capability);
  return facts;
}

std::array<char, 16> device_uuid(int ordinal) {
  CUuuid uuid;
  driver().check(PRECAST_LOOK_UP(cuDeviceGetUuid_v2)(&uuid, handle_of(ordinal)),
                 "reading the GPU's UUID");
  std::array<char, 16> bytes;
  std::memcpy(bytes.data(), uuid.bytes, bytes.size());
  return bytes;
}

const Gpu& device(int ordinal) {
  static std::mutex mutex;
  // No device is ever freed, since plans may outlive both a reset and static destructors.
  static auto& devices = *new std::map<int, const CudaDevice*>;
  const std::lock_guard lock(mutex);
  const CudaDevice*& known = devices[ordinal];
  if (!known || known->was_reset()) known = new CudaDevice(ordinal);
  return *known;
}

}  // namespace precast::cuda
