// Lays a portable weight out for a family's kernels.
#pragma once

#include "launch.h"
#include "layer.h"

namespace precast {

// The device's context must be current for every use.
class Preparation {
 public:
  Preparation(const std::shared_ptr<const Pack>& pack, const Layer& layer, const Device& device);

  void run(const precast_prepare_args& args) const;

 private:
  const Layer& layer_;
  std::vector<LoadedKernel> kernels_;
};

}  // namespace precast
