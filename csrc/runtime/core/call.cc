#include "core/call.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/tensor.h"

namespace precast {
namespace {

std::string axes_text(const int64_t* sizes, size_t rank) {
  return shape_text({nullptr, sizes, nullptr, static_cast<int32_t>(rank), 0});
}

bool is_trusted(const precast_tensor& tensor) { return tensor.ndim < 0; }

// The product, or else a number beyond every limit.
int64_t saturating_product(int64_t left, int64_t right) {
  int64_t product;
  return __builtin_mul_overflow(left, right, &product) ? INT64_MAX : product;
}

int64_t count_of(const int64_t* shape, size_t rank) {
  int64_t count = 1;
  for (size_t axis = 0; axis < rank; ++axis) count = saturating_product(count, shape[axis]);
  return count;
}

void check_contiguous(const Operand& operand, const precast_tensor& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) {
      fail(PRECAST_INPUT_ERROR, operand.name, " has the strides ",
           axes_text(tensor.strides, tensor.ndim), ", but must be contiguous: pass a contiguous ",
           operand.is_written() ? "array" : "copy");
    }
    stride *= tensor.shape[axis];
  }
}

// Whether each axis steps over all those of smaller strides, so that no two elements coincide.
bool has_distinct_elements(const precast_tensor& tensor) {
  std::pair<int64_t, int64_t> axes[kMaxOperandAxes];  // strides and sizes
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    axes[axis] = {tensor.strides[axis], tensor.shape[axis]};
  }
  std::stable_sort(axes, axes + tensor.ndim);
  int64_t extent = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const auto [stride, size] = axes[axis];
    if (size == 1) continue;
    if (stride < extent) return false;
    extent += (size - 1) * stride;
  }
  return true;
}

}  // namespace

Call::Call(const Interface& interface, const precast_operator_args& args, Purpose purpose)
    : interface_(interface), args_(args), purpose_(purpose) {
  std::copy_n(interface.settled.begin(), interface.signature.scope.names().size(), values.begin());
  check_counts();
  read_scalars();
  read_open_sizes();
  work_out_shapes();
  for (size_t index = 0; index < interface.operands.size(); ++index) {
    const Operand& operand = interface.operands[index];
    const precast_tensor* tensor = args.operands[index];
    begins_[index] = ends_[index] = 0;
    if (!check_presence(operand, tensor)) {
      values[operand.slot] = 0;
    } else if (tensor) {
      read_operand(index, *tensor);
    } else {  // an output that is yet to be allocated
      read_operand(index, {nullptr, shapes[index], nullptr,
                           static_cast<int32_t>(operand.shape.size()), operand.dtype});
    }
  }
  if (purpose == Purpose::kRun) check_overlaps();
}

void Call::check_counts() const {
  const Signature& signature = interface_.signature;
  const auto check = [&](const char* what, size_t given, const void* items, const auto& wanted) {
    if (given == wanted.size() && (items || given == 0)) return;
    fail(PRECAST_INPUT_ERROR, signature.name, " was given ", items ? given : 0, " ", what,
         ": pass ", wanted.size(), " (", listed(wanted, [](const auto& item) { return item.name; }),
         ")");
  };
  check("operands", args_.operand_count, args_.operands, signature.operands);
  check("scalars", args_.scalar_count, args_.scalars, signature.scalars);
  for (size_t index = 0; index < args_.operand_count; ++index) {
    const precast_tensor* tensor = args_.operands[index];
    if (!tensor || (interface_.is_flat && is_trusted(*tensor))) continue;
    if (tensor->ndim < 0 || tensor->ndim > kMaxAxes || (tensor->ndim > 0 && !tensor->shape)) {
      fail(PRECAST_INPUT_ERROR, signature.operands[index].name, " has ", tensor->ndim,
           " axes: pass an array with ", signature.operands[index].shape.size(),
           ", and their sizes");
    }
  }
}

void Call::read_scalars() {
  const Signature& signature = interface_.signature;
  for (size_t index = 0; index < signature.scalars.size(); ++index) {
    int64_t bits;
    std::memcpy(&bits, &args_.scalars[index], sizeof bits);
    const Scalar& scalar = signature.scalars[index];
    if (scalar.dtype == PRECAST_INT32 && (bits < INT32_MIN || bits > INT32_MAX)) {
      fail(PRECAST_INPUT_ERROR, scalar.name, " is ", bits, ": pass a number that fits int32");
    }
    values[signature.scalar_slot(index)] = bits;
  }
}

void Call::read_open_sizes() {
  for (const auto& [slot, index, axis] : interface_.open_sizes) {
    const Operand& operand = interface_.operands[index];
    const precast_tensor* tensor = args_.operands[index];
    if (!check_presence(operand, tensor)) {
      values[slot] = *interface_.signature.sizes[slot].usual;
      continue;
    }
    if (static_cast<size_t>(tensor->ndim) != operand.shape.size()) {
      fail(PRECAST_INPUT_ERROR, operand.name, " has shape ", shape_text(*tensor), ", but ",
           interface_.signature.name, " takes ", operand.shape.size(), " axes there: reshape it");
    }
    values[slot] = tensor->shape[axis];
  }
}

void Call::work_out_shapes() {
  bool writes = false, writes_nothing = true;
  for (size_t index = 0; index < interface_.operands.size(); ++index) {
    const Operand& operand = interface_.operands[index];
    const size_t rank = operand.shape.size();
    for (size_t axis = 0; axis < rank; ++axis) shapes[index][axis] = operand.shape[axis](values);
    if (std::any_of(shapes[index], shapes[index] + rank, [](int64_t size) { return size < 0; })) {
      fail(PRECAST_INPUT_ERROR, operand.name, " would have shape ", axes_text(shapes[index], rank),
           " in ", interface_.describe(values, true), ": pass larger sizes");
    }
    counts_[index] = count_of(shapes[index], rank);
    writes = writes || operand.is_written();
    if (operand.is_written() && counts_[index] > 0) writes_nothing = false;
  }
  is_empty = writes && writes_nothing;
  for (const Interface::OpenSize& open : interface_.open_sizes) {
    const Size& size = interface_.signature.sizes[open.slot];
    if (!is_empty && values[open.slot] < size.least) {
      fail(PRECAST_INPUT_ERROR, interface_.operands[open.operand].name, " has ", size.name, " = ",
           values[open.slot], ": it must be at least ", size.least);
    }
  }
}

// Returns whether the call has the operand, or will have it.
bool Call::check_presence(const Operand& operand, const precast_tensor* tensor) const {
  if (operand.chosen_by) {
    const Size& size = interface_.signature.sizes[*operand.chosen_by];
    const std::string& word = size.words[values[*operand.chosen_by]];
    if (word != operand.name && !tensor) return false;
    if (word != operand.name) {
      fail(PRECAST_INPUT_ERROR, operand.name, " was given, but ", size.name, " is ", word,
           ": leave it out, or set ", size.name, " to ", operand.name);
    }
  }
  if (tensor || (operand.role == Operand::Role::kOutput && purpose_ == Purpose::kQuery))
    return true;
  if (operand.is_optional) return false;
  fail(PRECAST_INPUT_ERROR, operand.name, " is missing: ", interface_.signature.name, " needs it");
}

void Call::read_operand(size_t index, const precast_tensor& tensor) {
  const Operand& operand = interface_.operands[index];
  const int32_t dtype = operand.dtype == kAnyType ? tensor.dtype : operand.dtype;
  if (operand.dtype == kAnyType) values[operand.dtype_slot()] = dtype;
  if (!is_trusted(tensor)) {
    if (tensor.dtype != dtype) {
      fail(PRECAST_INPUT_ERROR, operand.name, " is ", dtype_facts(tensor.dtype).array_name,
           ", but ", interface_.signature.name, " takes ", dtype_facts(operand.dtype).array_name,
           " there: convert it");
    }
    check_shape(index, tensor);
  }
  const int64_t extent = read_strides(index, tensor);
  if (extent > std::min(operand.most_elements, kLargestSize)) {
    fail(PRECAST_INPUT_ERROR, operand.name, " spans ", extent, " elements, and the limit is ",
         std::min(operand.most_elements, kLargestSize), ": split the call into smaller ones");
  }
  const int64_t address = address_of(tensor.data);
  if (extent == 0 || (address == 0 && purpose_ == Purpose::kQuery)) return;
  if (address == 0) {
    fail(PRECAST_INPUT_ERROR, operand.name, " has no storage: pass an array that holds data");
  }
  if (address % operand.alignment) {
    fail(PRECAST_INPUT_ERROR, operand.name, " is not aligned to ", operand.alignment,
         " bytes: pass a copy");
  }
  values[operand.slot] = begins_[index] = address;
  ends_[index] = address + extent * (dtype_bits(dtype) / 8);
}

void Call::check_shape(size_t index, const precast_tensor& tensor) const {
  const Operand& operand = interface_.operands[index];
  const int64_t* shape = shapes[index];
  const size_t rank = operand.shape.size();
  if (interface_.is_flat && !operand.is_strided) {
    if (count_of(tensor.shape, tensor.ndim) == counts_[index]) return;
  } else if (std::equal(shape, shape + rank, tensor.shape, tensor.shape + tensor.ndim)) {
    return;
  }
  fail(PRECAST_INPUT_ERROR, operand.name, " has shape ", shape_text(tensor),
       ", which does not fit ", interface_.describe(values, true), ": pass an array of shape ",
       axes_text(shape, rank));
}

// Returns how many elements lie from its first to its last.
int64_t Call::read_strides(size_t index, const precast_tensor& tensor) {
  const Operand& operand = interface_.operands[index];
  if (counts_[index] == 0 || counts_[index] > kLargestSize) return counts_[index];
  if (!operand.is_strided) {
    if (tensor.strides) check_contiguous(operand, tensor);
    return counts_[index];
  }
  int64_t dense_stride = 1, extent = 1;
  for (size_t axis = operand.shape.size(); axis-- > 0;) {
    const int64_t size = shapes[index][axis];
    // A library may give any stride to an axis of one element.
    const int64_t stride = tensor.strides && size > 1 ? tensor.strides[axis] : dense_stride;
    if (stride < 0) {
      fail(PRECAST_INPUT_ERROR, operand.name, " has a negative stride: pass a copy");
    }
    values[operand.slot + 1 + axis] = stride;
    extent += std::min(saturating_product(size - 1, stride), kLargestSize);
    dense_stride *= size;
  }
  if (operand.is_written() && tensor.strides && extent <= kLargestSize &&
      !has_distinct_elements(tensor)) {
    fail(PRECAST_INPUT_ERROR, operand.name, " is written, but has the strides ",
         axes_text(tensor.strides, tensor.ndim),
         ", with which elements may share memory: pass a contiguous array");
  }
  return extent;
}

void Call::check_overlaps() const {
  const std::vector<Operand>& operands = interface_.operands;
  for (size_t written = 0; written < operands.size(); ++written) {
    if (!operands[written].is_written()) continue;
    for (size_t other = 0; other < operands.size(); ++other) {
      if (other == written || !overlap(written, other)) continue;
      fail(PRECAST_INPUT_ERROR, operands[written].name, " overlaps ", operands[other].name,
           ", which would be overwritten while it is used: give ", operands[written].name,
           " memory of its own");
    }
  }
}

bool Call::overlap(size_t written, size_t other) const {
  if (!Span{begins_[written], ends_[written]}.intersects({begins_[other], ends_[other]})) {
    return false;
  }
  const Operand &first = interface_.operands[written], &second = interface_.operands[other];
  if (!first.is_strided && !second.is_strided) {
    const bool is_same = begins_[written] == begins_[other] && ends_[written] == ends_[other];
    return !(is_same && second.may_be == first.name);
  }
  if (second.may_be == first.name && is_same_view(written, other)) return false;
  // Parts of one wider array may interleave without touching.
  const precast_tensor &one = *args_.operands[written], &two = *args_.operands[other];
  if (one.ndim < 1 || two.ndim < 1) return true;
  const Rows rows(one, first.name.c_str(), one.shape[one.ndim - 1]);
  return rows.overlaps(Rows(two, second.name.c_str(), two.shape[two.ndim - 1]));
}

// Whether two strided operands have each of their elements at the same address.
bool Call::is_same_view(size_t one, size_t other) const {
  const Operand &first = interface_.operands[one], &second = interface_.operands[other];
  const size_t rank = first.shape.size();
  if (!first.is_strided || !second.is_strided || second.shape.size() != rank) return false;
  const auto strides = [&](const Operand& operand) { return &values[operand.slot + 1]; };
  return begins_[one] == begins_[other] && ends_[one] == ends_[other] &&
         std::equal(shapes[one], shapes[one] + rank, shapes[other]) &&
         std::equal(strides(first), strides(first) + rank, strides(second));
}

void Call::use_workspace(int64_t needed) {
  if (needed == 0) return;
  check_buffer(args_.workspace, "workspace");
  if (args_.workspace_bytes < static_cast<uint64_t>(needed)) {
    fail(PRECAST_INPUT_ERROR, "the workspace has ", args_.workspace_bytes, " bytes: pass ", needed,
         ", which precast_operator_workspace_bytes gives");
  }
  const Span workspace{address_of(args_.workspace), address_of(args_.workspace) + needed};
  for (size_t index = 0; index < interface_.operands.size(); ++index) {
    if (!workspace.intersects({begins_[index], ends_[index]})) continue;
    fail(PRECAST_INPUT_ERROR, "the workspace overlaps ", interface_.operands[index].name,
         ": give it memory of its own");
  }
  values[interface_.signature.scratch_slot()] = workspace.begin;
}

}  // namespace precast
