// A stand-in for libcuda.so.1. It runs no kernel: it logs calls as JSON lines, and enforces the
// real driver's rules on contexts, launch sizes, tensor maps, captures and forks.
//
//   FAKE_CUDA_LOG       the log file; without one, calls are quick
//   FAKE_CUDA_VERSION   such as 12080
//   FAKE_CUDA_GPUS      name:capability:SMs:shared bytes, joined by ';' (default: one H100)
//   FAKE_CUDA_HOST      up to 14 characters that set its GPUs' UUIDs apart
//   FAKE_CUDA_STATIC    the bytes of static shared memory in every kernel
//   FAKE_CUDA_FREE      the bytes of memory that a GPU says it has left
//   FAKE_CUDA_FAIL      function:status
//   FAKE_CUDA_CRASH, _FAULT, _HANG, _WRONG, _UNSTABLE, _FAST
//                       part of a kernel's name; that kernel behaves so
#include <cuda.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

struct CUctx_st {
  std::string name;
  int ordinal, capability, processors, shared_bytes;
  unsigned long long id = 1;  // which a reset changes
  bool is_destroyed = false;
};
struct CUmod_st {
  std::map<std::string, std::vector<size_t>> parameter_sizes;  // by kernel
  CUcontext context;
  unsigned long long context_id;
};
struct CUfunc_st {
  std::string name;
  CUmodule module;
  unsigned shared_limit = 48 * 1024;
};
struct CUgraph_st {
  double microseconds = 0;
};
struct CUevent_st {
  double at = 0;
};

namespace {

std::mutex mutex;
pid_t initialised_in = 0;
bool faulted = false;  // as after an illegal address, every later call fails
std::map<CUdeviceptr, size_t> allocations;
thread_local std::vector<CUcontext> contexts;
thread_local CUgraph capture = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local std::string last_matmul;
thread_local double clock_microseconds = 0;

std::string setting(const char* name, const char* otherwise = "") {
  const char* value = std::getenv((std::string("FAKE_CUDA_") + name).c_str());
  return value ? value : otherwise;
}

const std::string log_path = setting("LOG");
const int static_bytes = std::stoi(setting("STATIC", "0"));

bool named_by(const char* name, const std::string& kernel) {
  const char* part = std::getenv(name);
  return part && *part && kernel.find(part) != std::string::npos;
}

std::vector<CUctx_st>& gpus() {
  static std::vector<CUctx_st> all = [] {
    std::vector<CUctx_st> parsed;
    std::istringstream text(setting("GPUS", "NVIDIA H100 80GB HBM3:90:132:232448"));
    for (CUctx_st gpu; std::getline(text, gpu.name, ':'); text.ignore()) {
      char colon;
      text >> gpu.capability >> colon >> gpu.processors >> colon >> gpu.shared_bytes;
      gpu.ordinal = static_cast<int>(parsed.size());
      parsed.push_back(gpu);
    }
    return parsed;
  }();
  return all;
}

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

template <typename Number>
std::string list(const Number* values, size_t count) {
  std::string text = "[";
  for (size_t i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(values[i]);
  return text + "]";
}

CUresult enter(const std::string& call, bool needs_context, const std::string& details) {
  const std::lock_guard lock(mutex);
  if (FILE* log = log_path.empty() ? nullptr : std::fopen(log_path.c_str(), "a")) {
    std::fprintf(log, "{\"call\":\"%s\",\"device\":%d%s}\n", call.c_str(),
                 current() ? current()->ordinal : -1, details.c_str());
    std::fclose(log);
  }
  static const std::string fail = setting("FAIL");
  if (!fail.empty() && fail.rfind(call + ":", 0) == 0) {
    return static_cast<CUresult>(std::stoi(fail.substr(call.size() + 1)));
  }
  if (faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (call == "cuDriverGetVersion") return CUDA_SUCCESS;
  if (call == "cuInit" && gpus().empty()) return CUDA_ERROR_NO_DEVICE;
  if (call == "cuInit" && !initialised_in) initialised_in = getpid();
  if (initialised_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  return needs_context && !current() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

// From the cubin's own table, so that a launch with the wrong arguments shows in the log.
std::map<std::string, std::vector<size_t>> parameter_sizes(const char* image) {
  constexpr uint32_t kInfoSection = 0x70000000;
  constexpr char kSizedRecord = 4, kParameterInfo = 0x17;
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  const char* names = image + sections[header->e_shstrndx].sh_offset;
  std::map<std::string, std::vector<size_t>> kernels;
  for (int index = 0; index < header->e_shnum; ++index) {
    if (sections[index].sh_type != kInfoSection) continue;
    const std::string name = names + sections[index].sh_name;  // .nv.info.KERNEL
    std::vector<size_t>& sizes = kernels[name.substr(name.rfind('.') + 1)];
    const char* record = image + sections[index].sh_offset;
    for (const char* end = record + sections[index].sh_size; record < end;) {
      const auto* fields = reinterpret_cast<const uint16_t*>(record);
      if (record[1] == kParameterInfo) {
        sizes.resize(std::max<size_t>(sizes.size(), fields[4] + 1));
        sizes[fields[4]] = fields[7] >> 2;
      }
      record += 4 + (record[0] == kSizedRecord ? fields[1] : 0);
    }
  }
  return kernels;
}

// The real kernel counts the right outputs, and sums their bits.
void imitate_compare(const std::vector<int64_t>& arguments) {
  static uint64_t calls = 0;
  auto* report = reinterpret_cast<uint64_t*>(arguments[5]);
  report[0] = arguments[0] * arguments[1] - named_by("FAKE_CUDA_WRONG", last_matmul);
  report[1] = named_by("FAKE_CUDA_UNSTABLE", last_matmul) ? ++calls : 0;
}

// The kernels of routine_packs.py whose names start with `twice` double `count` floats.
void imitate_twice(const std::string& name, const std::vector<int64_t>& arguments) {
  const int64_t count = arguments[0];
  const auto* x = reinterpret_cast<const float*>(arguments[1]);
  auto* y = reinterpret_cast<float*>(arguments[2]);
  for (int64_t index = 0; index < count; ++index) y[index] = 2 * x[index];
  y[count - 1] += named_by("FAKE_CUDA_WRONG", name);
}

// A test's own imitation of kernels. It returns whether the kernel has faulted.
using Imitation = bool (*)(const char* kernel, const int64_t* arguments, int count, int threads);
Imitation imitation = nullptr;
const CUlaunchConfig* imitated_launch = nullptr;

}  // namespace

#define ENTER(needs_context, ...)                                                         \
  if (const CUresult status =                                                             \
          enter(__func__, needs_context, log_path.empty() ? "" : std::string(__VA_ARGS__))) \
  return status
#define FAKE(name, parameters, needs_context, ...) \
  CUresult name parameters {                       \
    ENTER(needs_context);                          \
    __VA_ARGS__;                                   \
    return CUDA_SUCCESS;                           \
  }
#undef cuEventElapsedTime

extern "C" {

void fake_imitate(Imitation function) { imitation = function; }

const CUlaunchConfig* fake_imitated_launch() { return imitated_launch; }

bool fake_is_allocated(CUdeviceptr address, size_t size) {
  auto next = allocations.upper_bound(address);
  return next != allocations.begin() && (--next, address + size <= next->first + next->second);
}

int fake_allocated_bytes() {
  size_t total = 0;
  for (const auto& [address, size] : allocations) total += size;
  return static_cast<int>(total);
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_FAKE";
  return CUDA_SUCCESS;
}

FAKE(cuDriverGetVersion, (int* version), false, *version = std::stoi(setting("VERSION", "13000")))
FAKE(cuInit, (unsigned), false, )
FAKE(cuDeviceGetCount, (int* count), false, *count = static_cast<int>(gpus().size()))
FAKE(cuDeviceGet, (CUdevice * device, int ordinal), false, *device = ordinal)
FAKE(cuDeviceGetName, (char* name, int size, CUdevice device), false,
     std::snprintf(name, size, "%s", gpus().at(device).name.c_str()))
FAKE(cuDeviceGetUuid_v2, (CUuuid * uuid, CUdevice device), false, *uuid = {},
     std::snprintf(uuid->bytes, sizeof *uuid, "%d%s", device, setting("HOST").c_str()))
FAKE(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice device), false,
     *context = &gpus().at(device), (*context)->is_destroyed = false)
FAKE(cuDevicePrimaryCtxReset_v2, (CUdevice device), false, ++gpus().at(device).id,
     gpus().at(device).is_destroyed = true)
FAKE(cuCtxGetId, (CUcontext context, unsigned long long* id), false,
     if (context->is_destroyed) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
     *id = context->id)
FAKE(cuCtxSetCurrent, (CUcontext context), false, contexts = {context})
FAKE(cuCtxGetCurrent, (CUcontext * context), false, *context = current())
FAKE(cuCtxGetDevice, (CUdevice * device), true, *device = current()->ordinal)
FAKE(cuCtxPushCurrent_v2, (CUcontext context), false, contexts.push_back(context))
FAKE(cuCtxPopCurrent_v2, (CUcontext * context), true, *context = current(), contexts.pop_back())
FAKE(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode * mode), false,
     std::swap(*mode, capture_mode))
FAKE(cuModuleLoadData, (CUmodule * module, const void* image), true,
     if (capture && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
         return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
     *module = new CUmod_st{parameter_sizes(static_cast<const char*>(image)), current(),
                            current()->id})
FAKE(cuModuleGetFunction, (CUfunction * function, CUmodule module, const char* name), true,
     if (!module->parameter_sizes.count(name)) return CUDA_ERROR_NOT_FOUND;
     *function = new CUfunc_st{name, module})
FAKE(cuFuncGetAttribute, (int* bytes, CUfunction_attribute, CUfunction), true, *bytes = static_bytes)
FAKE(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute attribute, int bytes), true,
     if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
     if (bytes + static_bytes > current()->shared_bytes) return CUDA_ERROR_INVALID_VALUE;
     function->shared_limit = bytes)
FAKE(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, CUfunction, int, size_t), true,
     *blocks = 1)
FAKE(cuOccupancyMaxActiveClusters, (int* clusters, CUfunction, const CUlaunchConfig* config), true,
     const int size = config->attrs[0].value.clusterDim.y;
     *clusters = current()->processors * (size > 2 ? 10 : 11) / 11 / size)
FAKE(cuStreamCreate, (CUstream * stream, unsigned), true, *stream = reinterpret_cast<CUstream>(new char))
FAKE(cuStreamDestroy_v2, (CUstream stream), false, delete reinterpret_cast<char*>(stream))
FAKE(cuStreamSynchronize, (CUstream), false, )
FAKE(cuMemcpyDtoHAsync_v2, (void* to, CUdeviceptr from, size_t size, CUstream), true,
     std::memcpy(to, reinterpret_cast<void*>(from), size))
FAKE(cuMemFree_v2, (CUdeviceptr address), true, const std::lock_guard lock(mutex);
     munmap(reinterpret_cast<void*>(address), allocations.at(address)), allocations.erase(address))
FAKE(cuMemGetInfo_v2, (size_t* free, size_t* total), true,
     *free = *total = std::stoull(setting("FREE", "85000000000")))
FAKE(cuMemHostAlloc, (void** address, size_t size, unsigned), true, *address = std::malloc(size))
FAKE(cuMemFreeHost, (void* address), true, std::free(address))
FAKE(cuStreamBeginCapture_v2, (CUstream, CUstreamCaptureMode), true, capture = new CUgraph_st)
FAKE(cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus* status), true,
     *status = capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
FAKE(cuStreamEndCapture, (CUstream, CUgraph* graph), true, *graph = capture, capture = nullptr)
FAKE(cuGraphInstantiateWithFlags, (CUgraphExec * executable, CUgraph graph, unsigned long long),
     true, *executable = reinterpret_cast<CUgraphExec>(new CUgraph_st(*graph)))
FAKE(cuGraphLaunch, (CUgraphExec executable, CUstream), true,
     clock_microseconds += reinterpret_cast<CUgraph>(executable)->microseconds)
FAKE(cuGraphDestroy, (CUgraph graph), false, delete graph)
FAKE(cuGraphExecDestroy, (CUgraphExec executable), false, delete reinterpret_cast<CUgraph>(executable))
FAKE(cuEventCreate, (CUevent * event, unsigned), true, *event = new CUevent_st)
FAKE(cuEventRecord, (CUevent event, CUstream), true, event->at = clock_microseconds)
FAKE(cuEventSynchronize, (CUevent), true, )
FAKE(cuEventElapsedTime, (float* milliseconds, CUevent start, CUevent stop), true,
     *milliseconds = static_cast<float>((stop->at - start->at) / 1e3))
FAKE(cuEventDestroy_v2, (CUevent event), false, delete event)

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  ENTER(false);
  const CUctx_st& gpu = gpus().at(device);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu.capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpu.capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpu.processors; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = gpu.shared_bytes; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 1 << 20; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
  ENTER(true, ",\"bytes\":" + std::to_string(size));
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(mutex);
  allocations[*address = reinterpret_cast<CUdeviceptr>(memory)] = size;
  return CUDA_SUCCESS;
}

// The log has an upload's first bytes.
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t size, CUstream) {
  ENTER(true, ",\"address\":" + std::to_string(to) + ",\"data\":" +
                  list(static_cast<const uint8_t*>(from), std::min<size_t>(size, 1024)));
  std::memcpy(reinterpret_cast<void*>(to), from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  const uint64_t arguments[] = {to, from, size, reinterpret_cast<uintptr_t>(stream)};
  // Other tests copy far more than is quick, or between made-up addresses.
  if (imitation) std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
  return enter(__func__, true, ",\"arguments\":" + list(arguments, 4));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
  const uint64_t arguments[] = {to, byte, size, reinterpret_cast<uintptr_t>(stream)};
  return enter(__func__, true, ",\"arguments\":" + list(arguments, 4));
}

// A launch logs the map as its address.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank,
                                void* address, const cuuint64_t* dims, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  ENTER(true, ",\"dims\":" + list(dims, rank) + ",\"strides\":" + list(strides, rank - 1) +
                  ",\"box\":" + list(box, rank));
  bool legal = reinterpret_cast<uintptr_t>(address) % 16 == 0 &&
               reinterpret_cast<uintptr_t>(map) % 64 == 0;
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    legal &= dims[axis] > 0 && (axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] >> 40 == 0));
  }
  std::memcpy(map, &address, sizeof address);
  return legal ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  std::vector<int64_t> arguments;
  for (const size_t size : function->module->parameter_sizes.at(function->name)) {
    const void* value = parameters[arguments.size()];
    arguments.push_back(size == 4 ? *static_cast<const int32_t*>(value)
                                  : *static_cast<const int64_t*>(value));
  }
  unsigned cluster[] = {1, 1, 1}, overlaps = 0;
  for (unsigned index = 0; index < config->numAttrs; ++index) {
    const CUlaunchAttribute& attribute = config->attrs[index];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      std::memcpy(cluster, &attribute.value.clusterDim, sizeof cluster);
    }
    overlaps |= attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  }
  const unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  const unsigned block[] = {config->blockDimX, config->blockDimY, config->blockDimZ};
  const std::string& name = function->name;
  const auto details = [&] {
    std::ostringstream text;
    text << ",\"kernel\":\"" << name << "\",\"grid\":" << list(grid, 3)
         << ",\"threads\":" << block[0] * block[1] * block[2] << ",\"block\":" << list(block, 3)
         << ",\"cluster\":" << list(cluster, 3)
         << ",\"overlaps\":" << overlaps << ",\"shared_bytes\":" << config->sharedMemBytes
         << ",\"stream\":" << reinterpret_cast<uintptr_t>(config->hStream)
         << ",\"arguments\":" << list(arguments.data(), arguments.size());
    return text.str();
  };
  ENTER(true, details());
  if (function->module->context != current()) return CUDA_ERROR_INVALID_HANDLE;
  if (function->module->context_id != current()->id) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
  if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535 ||
      grid[0] % cluster[0] || grid[1] % cluster[1] || config->sharedMemBytes > function->shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (named_by("FAKE_CUDA_CRASH", name)) std::abort();
  if (named_by("FAKE_CUDA_FAULT", name)) faulted = true;
  while (named_by("FAKE_CUDA_HANG", name)) pause();
  if (name.rfind("matmul", 0) == 0) last_matmul = name;
  if (name.rfind("compare", 0) == 0) imitate_compare(arguments);
  if (name.rfind("twice", 0) == 0) imitate_twice(name, arguments);
  imitated_launch = config;
  if (imitation && imitation(name.c_str(), arguments.data(), arguments.size(), block[0])) faulted = true;
  (capture ? capture->microseconds : clock_microseconds) += (named_by("FAKE_CUDA_FAST", name) ? 5 : 10) + cluster[1];
  return CUDA_SUCCESS;
}
}
