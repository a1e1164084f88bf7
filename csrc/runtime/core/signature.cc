#include "core/signature.h"

#include <algorithm>

#include "core/dtype.h"

namespace precast {
namespace {

constexpr int64_t kLargestAlignment = 256;  // which every allocator gives

int32_t dtype_named(const std::string& name) {
  const int32_t dtype = dtype_of_arrays(name);
  if (!dtype || dtype_bits(dtype) % 8) throw UnknownName("type", name);
  return dtype;
}

Size read_size(Reader& in) {
  Size size;
  size.name = in.text();
  size.varies = in.flag();
  size.least = in.integer();
  size.usual = in.optional([&] { return in.integer(); });
  size.words = in.table([&] { return in.text(); });
  return size;
}

Scalar read_scalar(Reader& in) {
  const Scalar scalar{in.text(), dtype_named(in.text())};
  constexpr int32_t kTypes[] = {PRECAST_INT32, PRECAST_INT64, PRECAST_FLOAT32, PRECAST_FLOAT64};
  if (!std::count(std::begin(kTypes), std::end(kTypes), scalar.dtype)) {
    throw UnknownName("type of scalar", dtype_name(scalar.dtype));
  }
  in.optional([&] { return in.view(); });  // Only Python fills in a default.
  return scalar;
}

Operand::Role read_role(Reader& in) {
  const std::string name = in.text();
  if (name == "input") return Operand::Role::kInput;
  if (name == "updated") return Operand::Role::kUpdated;
  if (name == "output") return Operand::Role::kOutput;
  throw UnknownName("role", name);
}

Expression read_axis(Reader& in, const Signature& signature) {
  Expression axis = Expression::within(signature.scope, in.view());
  if (!axis.reads_only([&](size_t slot) { return slot <= signature.prepared_bytes_slot(); })) {
    throw std::invalid_argument("a shape depends on more than sizes");
  }
  return axis;
}

size_t read_chooser(Reader& in, const Signature& signature) {
  const std::optional<size_t> slot = signature.scope.find(in.view());
  if (!slot || *slot >= signature.sizes.size() || signature.sizes[*slot].varies ||
      signature.sizes[*slot].words.empty()) {
    throw std::invalid_argument("an operand is chosen by something that is no choice");
  }
  return *slot;
}

// Leaves its slot unset.
Operand read_operand(Reader& in, const Signature& signature) {
  Operand operand{};
  operand.name = in.text();
  const std::string dtype = in.text();
  operand.dtype = dtype == "any" ? kAnyType : dtype_named(dtype);
  operand.shape = in.table([&] { return read_axis(in, signature); }, kMaxOperandAxes);
  operand.role = read_role(in);
  operand.is_optional = in.flag();
  operand.is_strided = in.flag();
  operand.alignment = std::max(in.integer(1, kLargestAlignment), dtype_bits(operand.dtype) / 8);
  operand.most_elements = in.integer(1);
  operand.may_be = in.optional([&] { return in.text(); });
  operand.chosen_by = in.optional([&] { return read_chooser(in, signature); });
  if (operand.dtype == kAnyType &&
      (!operand.is_strided || operand.role == Operand::Role::kOutput)) {
    throw std::invalid_argument("an operand of any type is an output, or is not strided");
  }
  return operand;
}

}  // namespace

Signature read_signature(Reader& in) {
  Signature signature;
  Scope& scope = signature.scope;
  signature.name = in.text();
  in.view();  // its kind
  signature.attributes = in.table([&] { return Attribute{in.text(), in.text(), in.flag()}; });
  signature.sizes = in.table([&] { return read_size(in); }, kMaxSizes);
  signature.scalars = in.table([&] { return read_scalar(in); }, kMaxScalars);
  for (const Size& size : signature.sizes) scope.add(size.name);
  for (const char* name : {"prepared_bytes", "processors", "scratch"}) scope.add(name);
  for (const Scalar& scalar : signature.scalars) scope.add(scalar.name);
  signature.operands = in.table([&] { return read_operand(in, signature); }, kMaxOperands);
  for (Operand& operand : signature.operands) {
    operand.slot = scope.add(operand.name);
    if (!operand.is_strided) continue;
    for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
      scope.add(operand.name + ".stride." + std::to_string(axis));
    }
    if (operand.dtype == kAnyType) scope.add(operand.name + ".dtype");
  }
  return signature;
}

Operand read_replacement(Reader& in, const Signature& signature) {
  Operand operand = read_operand(in, signature);
  for (const Operand& own : signature.operands) {
    if (own.name != operand.name || own.is_strided || operand.is_strided) continue;
    operand.slot = own.slot;
    return operand;
  }
  throw std::invalid_argument("a variant replaces no contiguous operand");
}

}  // namespace precast
