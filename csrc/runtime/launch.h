// The one launcher. Everything that differs between kernels is data in the pack.
#pragma once

#include "driver.h"
#include "pack.h"

namespace precast {

// A kernel that is loaded on a device. The device's context must be current for every use.
class LoadedKernel {
 public:
  // Loads each kernel once for each device, and keeps it and its pack until the process ends.
  LoadedKernel(const std::shared_ptr<const Pack>& pack, const Kernel& kernel, const Device& device);

  void launch(const Variables& variables, CUstream stream) const;

  // How many SMs clusters of `split` blocks can fill: a cluster cannot span groups of SMs.
  int64_t usable_processors(int64_t split) const;

 private:
  const Kernel* kernel_;
  const Device* device_;
  CUfunction function_;
};

}  // namespace precast
