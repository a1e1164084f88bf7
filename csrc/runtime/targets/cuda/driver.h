// The NVIDIA driver, opened on first use.
#pragma once

#include <cuda.h>

#include <string>

namespace precast::cuda {

// The names are the library's own symbols: cuda.h maps the plain names differently per release.
// clang-format off
#define PRECAST_DRIVER_FUNCTIONS(F)                                                          \
  F(cuInit) F(cuGetErrorName) F(cuDeviceGetCount) F(cuDeviceGet) F(cuDeviceGetName)          \
  F(cuDeviceGetAttribute) F(cuDevicePrimaryCtxRetain) F(cuCtxGetCurrent)                     \
  F(cuCtxPushCurrent_v2) F(cuCtxPopCurrent_v2) F(cuModuleLoadData) F(cuModuleGetFunction)    \
  F(cuFuncSetAttribute) F(cuOccupancyMaxActiveBlocksPerMultiprocessor)                       \
  F(cuOccupancyMaxActiveClusters) F(cuTensorMapEncodeTiled) F(cuLaunchKernelEx)              \
  F(cuMemcpyDtoDAsync_v2) F(cuMemsetD8Async) F(cuFuncGetAttribute)                           \
  F(cuThreadExchangeStreamCaptureMode)
// clang-format on

// A function that no launch needs. Libraries that stand in for the driver may lack some of these.
#define PRECAST_LOOK_UP(name) reinterpret_cast<decltype(&::name)>(driver().look_up(#name))

inline constexpr const char* kStartUpRemedy =
    "the driver is not working; check nvidia-smi, and that a container has access to the GPUs";
inline constexpr const char* kRemedyAfterKernels =
    "an earlier kernel may have failed; restart the process, and run `precast check`";

struct Driver {
#define PRECAST_POINTER(name) decltype(&::name) name;
  PRECAST_DRIVER_FUNCTIONS(PRECAST_POINTER)
#undef PRECAST_POINTER
  decltype(&::cuCtxGetId) cuCtxGetId;  // may be null
  int version;                         // of CUDA: 1000 * major + 10 * minor
  void* library;

  void* look_up(const char* name) const;
  void check(CUresult result, const char* doing) const {
    if (result != CUDA_SUCCESS) report(result, doing);
  }
  // `usual_remedy` is for the results that have none of their own.
  [[noreturn]] void report(CUresult result, const std::string& doing,
                           const char* usual_remedy = kRemedyAfterKernels) const;
};

// Throws if the driver is missing or too old, or sees no GPU.
const Driver& driver();

// Lets this thread make calls that would otherwise invalidate a graph capture, its own or
// another's.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace precast::cuda
