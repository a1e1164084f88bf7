// What an operator is called, and what a call passes to it. spec/signature.py explains the fields.
#pragma once

#include "core/expression.h"
#include "core/reader.h"

namespace precast {

inline constexpr size_t kMaxOperands = 32, kMaxScalars = 32, kMaxSizes = 24, kMaxOperandAxes = 8;

inline constexpr int32_t kAnyType = 0;  // for a strided operand whose type each call chooses

struct Attribute {
  std::string name, value;
  bool is_opt_in;
};

struct Size {
  std::string name;
  bool varies;
  int64_t least;
  std::optional<int64_t> usual;
  std::vector<std::string> words;
};

struct Scalar {
  std::string name;
  int32_t dtype;
};

struct Operand {
  enum class Role { kInput, kUpdated, kOutput };

  std::string name;
  int32_t dtype;  // or kAnyType
  std::vector<Expression> shape;
  Role role;
  bool is_optional, is_strided;
  int64_t alignment, most_elements;
  std::optional<std::string> may_be;
  std::optional<size_t> chosen_by;  // a size
  size_t slot;                      // of its address. Any strides follow, then a call's type

  bool is_written() const { return role != Role::kInput; }
  size_t dtype_slot() const { return slot + 1 + shape.size(); }
};

// Each size's slot is its position. The slots that these functions give come next.
struct Signature {
  std::string name;
  std::vector<Attribute> attributes;
  std::vector<Size> sizes;
  std::vector<Scalar> scalars;
  std::vector<Operand> operands;
  Scope scope;

  size_t prepared_bytes_slot() const { return sizes.size(); }
  size_t processors_slot() const { return sizes.size() + 1; }
  size_t scratch_slot() const { return sizes.size() + 2; }
  size_t scalar_slot(size_t scalar) const { return sizes.size() + 3 + scalar; }
};

Signature read_signature(Reader& in);

// An operand that takes the place of the signature's own of that name, and has its slot.
Operand read_replacement(Reader& in, const Signature& signature);

}  // namespace precast
