#include "targets/cuda/driver.h"

#include <dlfcn.h>

#include "core/error.h"

namespace precast::cuda {
namespace {

// Machine code from any CUDA x.y toolkit loads on a driver for x.0 or later. What counts is the
// built-in kernels' compiler, and not cuda.h: every function used here dates from 12.0 or before.
constexpr int kCudaMajor = PRECAST_CUDA_MAJOR;
constexpr int kOldestDriver = kCudaMajor >= 13 ? 580 : 525;

template <typename Function>
Function find_function(void* library, const char* name) {
  void* const function = dlsym(library, name);
  if (!function) {
    fail(PRECAST_DRIVER_ERROR, "the NVIDIA driver lacks ", name, ": install driver ", kOldestDriver,
         " or later");
  }
  return reinterpret_cast<Function>(function);
}

const char* remedy(CUresult result, const char* otherwise) {
  switch (result) {
    case CUDA_ERROR_STUB_LIBRARY:
      return "libcuda.so.1 is the CUDA toolkit's stub, and not a driver; take its `stubs` folder "
             "out of LD_LIBRARY_PATH, and install the NVIDIA driver";
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
      return "the GPU is unavailable, most often because another process has exclusive use of it; "
             "end that process, or check the compute mode in nvidia-smi";
    case CUDA_ERROR_SYSTEM_NOT_READY:
      return "a daemon that the driver needs is not running; on a machine with NVSwitch, start "
             "nvidia-fabricmanager, of the driver's own version";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return "libcuda.so.1 does not match the kernel's driver; reboot after a driver update, "
             "and take any other libcuda out of LD_LIBRARY_PATH";
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "libcuda.so.1 does not match the kernel's driver, and this GPU has no forward "
             "compatibility; remove the cuda-compat package, or update the driver and reboot";
    case CUDA_ERROR_DEVICE_NOT_LICENSED:
      return "this virtual GPU has no licence; see `nvidia-smi -q`";
    case CUDA_ERROR_MPS_CONNECTION_FAILED:
      return "the MPS daemon does not answer; start it, or unset CUDA_MPS_PIPE_DIRECTORY";
    case CUDA_ERROR_ECC_UNCORRECTABLE:
      return "the GPU's memory has a fault; see `nvidia-smi -q -d ECC`, or use another GPU";
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
      return "the device was reset; create plans and prepare weights again, "
             "or restart a Python process";
    case CUDA_ERROR_NO_DEVICE:
      return "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_NOT_INITIALIZED:
      return "CUDA cannot be used after a fork from a process that used it; "
             "start workers with the 'spawn' method";
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
      return "its pack may be built with a later CUDA than the driver supports; "
             "update the driver, or build the pack with an earlier nvcc";
    case CUDA_ERROR_OUT_OF_MEMORY: return "free some GPU memory";
    case CUDA_ERROR_INVALID_HANDLE:
    case CUDA_ERROR_INVALID_CONTEXT: return "pass a live stream of the weight's own device";
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
      return "prepare weights before capturing a CUDA graph";
    default: return otherwise;
  }
}

Driver open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    fail(PRECAST_DRIVER_ERROR, "no NVIDIA driver was found (", dlerror(), "): install driver ",
         kOldestDriver, " or later, and start a container with access to the GPUs");
  }
  int version = 0;
  if (const CUresult result =
          find_function<decltype(&cuDriverGetVersion)>(library, "cuDriverGetVersion")(&version)) {
    fail(PRECAST_DRIVER_ERROR, "asking for the driver's version failed (", result,
         "): ", remedy(result, kStartUpRemedy));
  }
  if (version / 1000 < kCudaMajor) {
    fail(PRECAST_DRIVER_ERROR, "the NVIDIA driver is too old: it supports CUDA ", version / 1000,
         ".", version % 1000 / 10, ", and these kernels need CUDA ", kCudaMajor,
         ": install driver ", kOldestDriver, " or later",
         kCudaMajor > 12 && version / 1000 == 12 ? ", or use precast-cu12" : "");
  }
  Driver opened;
  opened.version = version;
  opened.library = library;
#define PRECAST_FIND(name) opened.name = find_function<decltype(opened.name)>(library, #name);
  PRECAST_DRIVER_FUNCTIONS(PRECAST_FIND)
#undef PRECAST_FIND
  // Libraries that stand in for the driver, to share or to forward a GPU, may lack this one.
  opened.cuCtxGetId = reinterpret_cast<decltype(&cuCtxGetId)>(dlsym(library, "cuCtxGetId"));
  if (const CUresult result = opened.cuInit(0)) {
    opened.report(result, "starting CUDA", kStartUpRemedy);
  }
  return opened;
}

}  // namespace

void* Driver::look_up(const char* name) const { return find_function<void*>(library, name); }

void Driver::report(CUresult result, const std::string& doing, const char* usual_remedy) const {
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  fail(PRECAST_DRIVER_ERROR, doing, " failed with ", name ? name : "an unknown error", " (", result,
       "): ", remedy(result, usual_remedy));
}

const Driver& driver() {
  static const Driver instance = open_driver();
  return instance;
}

}  // namespace precast::cuda
