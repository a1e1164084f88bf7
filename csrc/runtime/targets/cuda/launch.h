// The one launcher. Everything that differs between kernels is data in the pack.
#pragma once

#include <map>
#include <mutex>

#include "core/device.h"
#include "targets/cuda/driver.h"

namespace precast::cuda {

std::string launch_obstacle(const Kernel& kernel, const Values& values, const DeviceFacts& device);

// What is loaded in one context, which must be current.
class LoadedKernels {
 public:
  explicit LoadedKernels(const DeviceFacts& device) : device_(device) {}

  const Function& load(const std::shared_ptr<const Pack>& pack, const Kernel& kernel);

 private:
  struct Module {
    std::shared_ptr<const Pack> pack;  // which keeps the addresses in keys from being reused
    CUmodule handle;
  };

  CUmodule module_of(const std::shared_ptr<const Pack>& pack, const Kernel& kernel);

  const DeviceFacts& device_;
  std::mutex mutex_;
  std::map<const char*, Module> modules_;  // by cubin, which kernels may share
  std::map<const Kernel*, std::unique_ptr<Function>> functions_;
};

}  // namespace precast::cuda
