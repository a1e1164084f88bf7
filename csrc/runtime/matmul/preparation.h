// Lays a portable weight out for a family's kernels.
#pragma once

#include "matmul/layer.h"

namespace precast {

// The device must be current for every use.
class Preparation {
 public:
  Preparation(const std::shared_ptr<const Pack>& pack, const Layer& layer, const Device& device);

  void run(const precast_prepare_args& args) const;

 private:
  const Layer& layer_;
  const Device& device_;
  std::vector<LoadedKernel> kernels_;
};

}  // namespace precast
