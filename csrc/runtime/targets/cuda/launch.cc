#include "targets/cuda/launch.h"

#include <algorithm>

#include "core/error.h"

namespace precast::cuda {
namespace {

constexpr int64_t kLargestGrid[] = {INT32_MAX, 65535, 65535}, kLargestBlock[] = {1024, 1024, 64};
constexpr int64_t kMostThreads = 1024;

bool fits_int32(int64_t value) { return value >= INT32_MIN && value <= INT32_MAX; }

double as_double(int64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

int32_t narrow(int64_t value) {
  if (!fits_int32(value)) {
    fail(PRECAST_INPUT_ERROR, "a size of ", value,
         " is beyond a kernel's limit of 2**31 - 1: split the problem into smaller ones");
  }
  return static_cast<int32_t>(value);
}

void encode(const Argument& argument, const Values& values, CUtensorMap* map) {
  cuuint64_t dims[kMaxTensorRank], strides[kMaxTensorRank];
  cuuint32_t box[kMaxTensorRank], element_strides[kMaxTensorRank];
  const size_t rank = argument.dims.size();
  for (size_t axis = 0; axis < rank; ++axis) {
    dims[axis] = argument.dims[axis](values);
    if (axis > 0) strides[axis - 1] = argument.byte_strides[axis - 1](values);
    box[axis] = static_cast<cuuint32_t>(argument.box[axis](values));
    element_strides[axis] = 1;
  }
  const Driver& api = driver();
  api.check(api.cuTensorMapEncodeTiled(map, static_cast<CUtensorMapDataType>(argument.dtype),
                                       static_cast<cuuint32_t>(rank),
                                       reinterpret_cast<void*>(argument.value(values)), dims,
                                       strides, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                       static_cast<CUtensorMapSwizzle>(argument.swizzle),
                                       static_cast<CUtensorMapL2promotion>(argument.l2_promotion),
                                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            "describing an array to the copy engine");
}

struct Configuration : CUlaunchConfig {
  Configuration(const Kernel& kernel, const Values& values, void* stream) : CUlaunchConfig{} {
    const auto size = [&](const Expression& expression) {
      return static_cast<unsigned>(narrow(expression(values)));
    };
    gridDimX = size(kernel.grid[0]);
    gridDimY = size(kernel.grid[1]);
    gridDimZ = size(kernel.grid[2]);
    blockDimX = size(kernel.block[0]);
    blockDimY = size(kernel.block[1]);
    blockDimZ = size(kernel.block[2]);
    sharedMemBytes = size(kernel.shared_bytes);
    hStream = static_cast<CUstream>(stream);
    attrs = storage;
    const unsigned x = size(kernel.cluster[0]), y = size(kernel.cluster[1]);
    if (const unsigned z = size(kernel.cluster[2]); x * y * z > 1) {
      storage[numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      storage[numAttrs++].value.clusterDim = {x, y, z};
    }
  }
  Configuration(const Configuration&) = delete;

  int64_t blocks() const { return int64_t{gridDimX} * gridDimY * gridDimZ; }

  void overlap_previous_kernel() {
    storage[numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    storage[numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }

  // Blocks that start early would pile up on the SMs that happen to be free, and then finish late.
  // Asking for more shared memory keeps each SM to its fair number.
  void spread_blocks(const DeviceFacts& device, int static_bytes) {
    const int64_t fair = (blocks() + device.processors - 1) / device.processors;
    const int64_t padded = device.shared_bytes / (fair + 1) + 1 - static_bytes;
    sharedMemBytes = static_cast<unsigned>(std::max<int64_t>(sharedMemBytes, padded));
  }

  CUlaunchAttribute storage[2];
};

class CudaFunction final : public Function {
 public:
  CudaFunction(CUmodule module, const Kernel& kernel, const DeviceFacts& device)
      : kernel_(kernel), device_(device) {
    const Driver& api = driver();
    CUresult result = api.cuModuleGetFunction(&handle_, module, kernel.symbol.c_str());
    if (!result) {
      result = api.cuFuncGetAttribute(&static_bytes_, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle_);
    }
    if (!result) {
      result = api.cuFuncSetAttribute(handle_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      device.shared_bytes - static_bytes_);
    }
    if (result) api.report(result, "loading " + kernel.name);
  }

  void launch(const Values& values, Start start, void* stream) const override {
    CUtensorMap maps[kMaxTensorMaps];
    union {
      int32_t int32;
      int64_t int64;
      float float32;
    } scalars[kMaxArguments];
    void* pointers[kMaxArguments];
    size_t count = 0, map_count = 0;
    for (const Argument& argument : kernel_.arguments) {
      pointers[count] = &scalars[count];
      if (argument.kind == Argument::Kind::kTensorMap) {
        encode(argument, values, &maps[map_count]);
        pointers[count] = &maps[map_count++];
      } else if (argument.kind == Argument::Kind::kInt32) {
        scalars[count].int32 = narrow(argument.value(values));
      } else if (argument.kind == Argument::Kind::kFloat32) {
        scalars[count].float32 = static_cast<float>(as_double(argument.value(values)));
      } else {  // A float64 is its bits already.
        scalars[count].int64 = argument.value(values);
      }
      ++count;
    }
    Configuration configuration(kernel_, values, stream);
    if (configuration.blocks() == 0) return;
    if (start != Start::kAfterPrevious) configuration.overlap_previous_kernel();
    if (start == Start::kEarlySpread) configuration.spread_blocks(device_, static_bytes_);
    const Driver& api = driver();
    if (const CUresult result = api.cuLaunchKernelEx(&configuration, handle_, pointers, nullptr)) {
      api.report(result, "launching " + kernel_.name);
    }
  }

  // An SM divides its memory between L1 and shared memory as its first block asks, and keeps that
  // division until it is empty.
  void leave_room() const override {
    const Driver& api = driver();
    api.check(api.cuFuncSetAttribute(handle_, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                     CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
              "dividing shared memory");
  }

  // A cluster cannot span groups of SMs, so clusters leave some idle.
  int64_t usable_processors(const Values& values) const override {
    const Configuration configuration(kernel_, values, nullptr);
    if (configuration.numAttrs == 0) return device_.processors;
    const auto [x, y, z] = configuration.storage[0].value.clusterDim;
    const auto threads =
        configuration.blockDimX * configuration.blockDimY * configuration.blockDimZ;
    const RelaxedCapture relaxed;
    const Driver& api = driver();
    int clusters = 0, blocks_per_processor = 0;
    api.check(api.cuOccupancyMaxActiveClusters(&clusters, handle_, &configuration),
              "counting clusters");
    api.check(api.cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_processor, handle_,
                                                              static_cast<int>(threads),
                                                              configuration.sharedMemBytes),
              "counting resident blocks");
    const int64_t blocks = int64_t{clusters} * x * y * z;
    return std::min<int64_t>(device_.processors, blocks / std::max(blocks_per_processor, 1));
  }

 private:
  const Kernel& kernel_;
  const DeviceFacts& device_;
  CUfunction handle_;
  int static_bytes_ = 0;
};

}  // namespace

std::string launch_obstacle(const Kernel& kernel, const Values& values, const DeviceFacts& device) {
  if (const int64_t bytes = kernel.shared_bytes(values); bytes < 0 || bytes > device.shared_bytes) {
    return joined(kernel.name, " needs ", bytes, " bytes of shared memory, and a block may have ",
                  device.shared_bytes, "; use smaller sizes, or build the pack for this GPU");
  }
  int64_t threads = 1;
  for (size_t axis = 0; axis < kernel.grid.size(); ++axis) {
    if (const int64_t size = kernel.grid[axis](values); size < 0 || size > kLargestGrid[axis]) {
      return joined(kernel.name, " would need ", size, " blocks on an axis that holds ",
                    kLargestGrid[axis], "; split the problem");
    }
    const int64_t size = kernel.block[axis](values);
    if (size < 1 || size > kLargestBlock[axis] || (threads *= size) > kMostThreads) {
      return joined(kernel.name, " would have ", size, " threads on axis ", axis,
                    " of a block, which holds ", kMostThreads, " in all; use other sizes");
    }
  }
  for (const Argument& argument : kernel.arguments) {
    if (argument.kind != Argument::Kind::kInt32 || fits_int32(argument.value(values))) continue;
    return joined(kernel.name, " would get ", argument.value(values),
                  " as an int32 argument; split the problem");
  }
  return {};
}

const Function& LoadedKernels::load(const std::shared_ptr<const Pack>& pack, const Kernel& kernel) {
  const std::lock_guard lock(mutex_);
  if (const auto found = functions_.find(&kernel); found != functions_.end()) return *found->second;
  const RelaxedCapture relaxed;
  auto function = std::make_unique<CudaFunction>(module_of(pack, kernel), kernel, device_);
  return *functions_.emplace(&kernel, std::move(function)).first->second;
}

CUmodule LoadedKernels::module_of(const std::shared_ptr<const Pack>& pack, const Kernel& kernel) {
  const char* const key = kernel.image.data();
  if (const auto found = modules_.find(key); found != modules_.end()) return found->second.handle;
  pack->verify(kernel);
  const std::string image(kernel.image);  // the driver expects an aligned image
  CUmodule module;
  if (const CUresult result = driver().cuModuleLoadData(&module, image.data())) {
    driver().report(result, "loading " + kernel.name);
  }
  modules_.emplace(key, Module{pack, module});
  return module;
}

}  // namespace precast::cuda
