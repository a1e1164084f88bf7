// The names to which the matmul gives values, in the expressions of its kernels and its families.
#pragma once

#include "core/device.h"

namespace precast {

// The settings tell a family's preparation kernels which of its formats they read.
// clang-format off
#define PRECAST_SETTINGS(V)                                                                 \
  V(setting0) V(setting1) V(setting2) V(setting3) V(setting4) V(setting5) V(setting6)       \
  V(setting7) V(setting8) V(setting9) V(setting10) V(setting11) V(setting12) V(setting13)   \
  V(setting14) V(setting15)

// Addresses and dtypes are integers too, and strides count bytes.
#define PRECAST_VARIABLES(V)                                                                \
  V(M) V(N) V(K) V(split) V(processors) V(dependent) V(weight)                              \
  V(x) V(x_stride) V(x_dtype) V(x_scale) V(x_scale_stride) V(x_scale_group_stride)          \
  V(y) V(y_stride) V(y_dtype) V(y_scale) V(bias) V(bias_stride) V(bias_dtype)               \
  V(epilogue) V(operand) V(operand_stride) V(operand_kind)                                  \
  V(positions) V(width) V(groups) V(group_size) V(group_offset) V(block_rows)               \
  V(codes) V(scales) V(scale_dtype) V(zeros) V(float_zeros) V(offsets) V(table)             \
  V(global_scale) V(column_order)                                                           \
  V(outer_stride) V(middle_stride) V(column_stride) V(middle_rows) V(inner_rows)            \
  V(bounds) V(report) V(m_period) V(n_period) PRECAST_SETTINGS(V)
// clang-format on

struct Variables {
#define PRECAST_FIELD(name) int64_t name = 0;
  PRECAST_VARIABLES(PRECAST_FIELD)
#undef PRECAST_FIELD
};

// Which variable each slot of a scope stands for.
class Slots {
 public:
  // Throws UnknownName at a name that is no variable.
  explicit Slots(const Scope& scope);

  Values values(const Variables& variables) const {
    Values values;
    for (size_t slot = 0; slot < members_.size(); ++slot) values[slot] = variables.*members_[slot];
    return values;
  }

 private:
  std::vector<int64_t Variables::*> members_;
};

// Throws unless the pack's families use only these variables.
void check_variables(const Pack& pack);

// One of a family's kernels on a device, which must be current for every use.
class LoadedKernel {
 public:
  LoadedKernel(const std::shared_ptr<const Pack>& pack, const Kernel& kernel, const Device& device)
      : slots_(kernel.scope), function_(&device.load(pack, kernel)) {}

  void launch(const Variables& variables, void* stream) const {
    const Start start = variables.dependent ? Start::kEarlySpread : Start::kAfterPrevious;
    function_->launch(slots_.values(variables), start, stream);
  }

  void leave_room() const { function_->leave_room(); }

  // How many processors clusters of `split` blocks can fill.
  int64_t usable_processors(int64_t split) const;

 private:
  Slots slots_;
  const Function* function_;
};

}  // namespace precast
