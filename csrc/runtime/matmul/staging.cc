#include "matmul/staging.h"

#include "core/dtype.h"

namespace precast {
namespace {

constexpr int kKernelAxes = 3;  // of rows; any further ones take a launch for each position
constexpr int64_t kScaleBytes = sizeof(float);

Axis row_axis(const Rows& x, int index) { return index < x.rank ? x.axes[index] : Axis{1, 0}; }

int64_t launch_address(const Rows& x, int64_t launch) {
  int64_t address = x.address;
  for (int index = kKernelAxes; index < x.rank; ++index) {
    address += launch % x.axes[index].size * x.axes[index].stride;
    launch /= x.axes[index].size;
  }
  return address;
}

int64_t scale_row_bytes(const Layer& layer) {
  const int64_t group_size = layer.family.activation_group_size;
  return kScaleBytes * (group_size ? ceil_div(layer.width, group_size) : 1);
}

}  // namespace

Staging::Staging(const std::shared_ptr<const Pack>& pack, const Layer& layer, const Device& device)
    : layer_(layer),
      row_bytes_(layer.width * layer.family.x_bits / 8),
      scale_row_bytes_(scale_row_bytes(layer)),
      gather_(pack, *layer.family.gather, device) {
  if (!layer.family.quantize) return;
  quantize_.emplace(pack, *layer.family.quantize, device);
  if (device.has_dependent_launch) quantize_->leave_room();  // for the matmul to start beside it
}

int64_t Staging::workspace_bytes(const Rows& x) const {
  if (x.dtype != layer_.activation) return scales_offset(x) + x.count * scale_row_bytes_;
  const bool in_place = x.is_matrix() && (x.address | x.stride()) % kAlignment == 0 &&
                        layer_.width == layer_.k && !layer_.ordered &&
                        dtype_bits(x.dtype) == layer_.family.x_bits;
  return in_place ? 0 : x.count * row_bytes_;
}

Staged Staging::stage(const Operands& operands, int64_t prepared, void* stream) const {
  const Rows& x = operands.x;
  const Scales& given = operands.x_scale;
  const int64_t needed = workspace_bytes(x);
  if (!needed) return {x.address, x.stride(), given};

  const bool quantizes = x.dtype != layer_.activation;
  Staged staged{operands.workspace(needed), row_bytes_, given, true};
  if (quantizes) {
    const int64_t group_stride = layer_.family.activation_group_size ? kScaleBytes : 0;
    staged.scales = {staged.address + scales_offset(x), scale_row_bytes_, group_stride};
  }
  const Axis inner = row_axis(x, 0), middle = row_axis(x, 1), outer = row_axis(x, 2);
  Variables variables = layer_.variables();
  variables.M = inner.size * middle.size * outer.size;
  variables.inner_rows = inner.size;
  variables.middle_rows = middle.size;
  variables.column_order = layer_.column_order(prepared);
  variables.x_dtype = x.dtype;
  variables.column_stride = x.column.stride;
  variables.x_stride = inner.stride;
  variables.middle_stride = middle.stride;
  variables.outer_stride = outer.stride;
  variables.x_scale_stride = given.stride;
  variables.x_scale_group_stride = given.group_stride;
  variables.y_stride = row_bytes_;
  for (int64_t row = 0; row < x.count; row += variables.M) {
    variables.x = launch_address(x, row / variables.M);
    variables.x_scale = given.address + row * given.stride;
    variables.y = staged.address + row * row_bytes_;
    variables.y_scale = staged.scales.address + row * staged.scales.stride;
    (quantizes ? *quantize_ : gather_).launch(variables, stream);
  }
  return staged;
}

}  // namespace precast
