// Brings x into the form that the matmul kernels read: aligned, padded, ordered and quantised.
#pragma once

#include <optional>

#include "matmul/operands.h"

namespace precast {

struct Staged {
  int64_t address, stride;
  Scales scales;
  bool is_under_way = false;  // whether a kernel was launched to write it
};

// The device must be current to make one, and to stage.
class Staging {
 public:
  Staging(const std::shared_ptr<const Pack>& pack, const Layer& layer, const Device& device);

  // 0 if the kernels can read x where it is.
  int64_t workspace_bytes(const Rows& x) const;

  // Launches whatever x needs, if anything.
  Staged stage(const Operands& operands, int64_t prepared, void* stream) const;

 private:
  int64_t scales_offset(const Rows& x) const { return round_up(x.count * row_bytes_, kAlignment); }

  const Layer& layer_;
  int64_t row_bytes_, scale_row_bytes_;  // in the workspace
  LoadedKernel gather_;
  std::optional<LoadedKernel> quantize_;
};

}  // namespace precast
