#include "core/tensor.h"

#include <algorithm>
#include <cstdlib>

#include "core/dtype.h"

namespace precast {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 40;  // far beyond any GPU; products stay in range

int64_t bounded_product(int64_t left, int64_t right, const char* name) {
  int64_t product;
  if (__builtin_mul_overflow(left, right, &product) || product > kMaxElements ||
      product < -kMaxElements) {
    fail(PRECAST_INPUT_ERROR, name, " spans more than 2**40 elements: check its shape and strides");
  }
  return product;
}

}  // namespace

std::string shape_text(const precast_tensor& tensor) {
  std::string text = "[";
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    text += (axis ? ", " : "") + std::to_string(tensor.shape[axis]);
  }
  return text + "]";
}

Rows::Rows(const precast_tensor& tensor, const char* name, int64_t columns) {
  if (tensor.ndim < 1 || tensor.ndim > kMaxAxes || !tensor.shape) {
    fail(PRECAST_INPUT_ERROR, name, " has ", tensor.ndim, " axes: pass an array with 1 to ",
         kMaxAxes, " axes, the last of size ", columns);
  }
  if (tensor.shape[tensor.ndim - 1] != columns) {
    fail(PRECAST_INPUT_ERROR, name, " has shape ", shape_text(tensor),
         ", which does not fit the weight: its last axis must have size ", columns);
  }
  read(tensor, name, tensor.ndim - 1);
}

Rows::Rows(const precast_tensor& tensor, const char* name) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxAxes || (tensor.ndim && !tensor.shape)) {
    fail(PRECAST_INPUT_ERROR, name, " has ", tensor.ndim, " axes: pass an array with at most ",
         kMaxAxes, " axes, and their sizes");
  }
  read(tensor, name, tensor.ndim);
}

void Rows::read(const precast_tensor& tensor, const char* name, int row_axes) {
  dtype = tensor.dtype;
  element_bytes = ceil_div(dtype_bits(dtype), 8);
  address = address_of(tensor.data);
  span = {address, address + element_bytes};
  const auto add_axis = [&](int64_t size, int64_t element_stride) {
    const int64_t reach = bounded_product(size - 1, element_stride, name) * element_bytes;
    (reach < 0 ? span.begin : span.end) += reach;
    return Axis{size, element_stride * element_bytes};
  };
  const int64_t columns = row_axes < tensor.ndim ? tensor.shape[row_axes] : 1;
  column = add_axis(columns, tensor.strides && columns > 1 ? tensor.strides[row_axes] : 1);
  for (int index = row_axes - 1; index >= 0; --index) {
    const int64_t size = tensor.shape[index];
    if (size < 0) fail(PRECAST_INPUT_ERROR, name, " has a negative size: check its shape");
    const int64_t element_stride =
        tensor.strides ? tensor.strides[index] : bounded_product(count, columns, name);
    count = bounded_product(count, size, name);
    if (size <= 1) continue;
    const Axis axis = add_axis(size, element_stride);
    if (rank && axis.stride == axes[rank - 1].size * axes[rank - 1].stride) {
      axes[rank - 1].size *= size;
    } else {
      axes[rank++] = axis;
    }
  }
}

void Rows::check_address(const char* name) const {
  if (count && (!address || address % element_bytes)) {
    fail(PRECAST_INPUT_ERROR, name,
         " has a null or unaligned address: pass an array that holds data");
  }
}

bool Rows::is_matrix() const {
  return column.stride == element_bytes && rank <= 1 && stride() >= row_bytes();
}

// Parts of one wider array may interleave without touching. Each then keeps to its own run of
// every period of some length, which is the stride of an axis.
bool Rows::overlaps(const Rows& other) const {
  if (!span.intersects(other.span)) return false;
  const auto separates = [&](const Axis& axis) {
    const int64_t period = axis.stride;
    if (period <= 0) return false;
    const int64_t gap = ((other.span.begin - span.begin) % period + period) % period;
    return run_bytes(period) <= gap && gap + other.run_bytes(period) <= period;
  };
  return std::none_of(axes, axes + rank, separates) &&
         std::none_of(other.axes, other.axes + other.rank, separates);
}

int64_t Rows::run_bytes(int64_t period) const {
  const auto reach = [&](const Axis& axis) {
    return axis.stride % period ? (axis.size - 1) * std::abs(axis.stride) : 0;
  };
  int64_t bytes = element_bytes + reach(column);
  for (int index = 0; index < rank; ++index) bytes += reach(axes[index]);
  return bytes;
}

}  // namespace precast
