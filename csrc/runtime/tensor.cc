#include "tensor.h"

#include "error.h"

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

const char* dtype_name(int64_t dtype) {
  switch (dtype) {
    case PRECAST_FLOAT16: return "float16";
    case PRECAST_BFLOAT16: return "bfloat16";
    case PRECAST_FLOAT32: return "float32";
    default: return "an unknown type";
  }
}

std::string shape_text(const precast_tensor& tensor) {
  std::string text = "[";
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    text += (axis ? ", " : "") + std::to_string(tensor.shape[axis]);
  }
  return text + "]";
}

Rows::Rows(const precast_tensor& tensor, const char* name, int32_t dtype, int64_t columns)
    : address(reinterpret_cast<int64_t>(tensor.data)) {
  if (tensor.dtype != dtype) {
    fail(PRECAST_INPUT_ERROR, name, " is ", dtype_name(tensor.dtype),
         ", but the weight was prepared for ", dtype_name(dtype), ": convert ", name,
         ", or prepare the weight with another activation type");
  }
  if (tensor.ndim < 1 || tensor.ndim > kMaxAxes || !tensor.shape) {
    fail(PRECAST_INPUT_ERROR, name, " has ", tensor.ndim, " axes: pass an array with 1 to ",
         kMaxAxes, " axes, the last of size ", columns);
  }
  const int last = tensor.ndim - 1;
  if (tensor.shape[last] != columns) {
    fail(PRECAST_INPUT_ERROR, name, " has shape ", shape_text(tensor),
         ", which does not fit the weight: its last axis must have size ", columns);
  }
  span = {address, address + kElementBytes};
  const auto extend = [&](const Axis& axis) {
    const int64_t reach = bounded_product(axis.size - 1, axis.stride, name) * kElementBytes;
    (reach < 0 ? span.begin : span.end) += reach;
  };
  column = {columns, tensor.strides && columns > 1 ? tensor.strides[last] : 1};
  extend(column);
  for (int index = last - 1; index >= 0; --index) {
    const int64_t size = tensor.shape[index];
    if (size < 0) fail(PRECAST_INPUT_ERROR, name, " has a negative size: check its shape");
    const Axis axis{size,
                    tensor.strides ? tensor.strides[index] : bounded_product(count, columns, name)};
    count = bounded_product(count, size, name);
    if (size <= 1) continue;
    extend(axis);
    if (rank && axis.stride == axes[rank - 1].size * axes[rank - 1].stride) {
      axes[rank - 1].size *= size;
    } else {
      axes[rank++] = axis;
    }
  }
}

void Rows::check_address(const char* name) const {
  if (count && (!address || address % kElementBytes)) {
    fail(PRECAST_INPUT_ERROR, name, " has a null or odd address: pass an array that holds data");
  }
}

bool Rows::is_matrix() const { return column.stride == 1 && rank <= 1 && stride() >= column.size; }

bool Rows::overlaps(const Rows& other) const {
  if (!span.intersects(other.span)) return false;
  if (!is_matrix() || !other.is_matrix() || stride() != other.stride()) return true;
  // Two sets of columns of one wider matrix may interleave without touching.
  const int64_t gap = ((other.address - address) / kElementBytes % stride() + stride()) % stride();
  return gap < column.size || gap + other.column.size > stride();
}

}  // namespace precast
