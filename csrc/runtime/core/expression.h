// Postfix integer expressions, such as "N 31 + 32 /". Their names become slots as they are read.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace precast {

inline constexpr size_t kMaxSlots = 384;

// The value of each name of a scope, at its slot. An address is an integer too, and a float is the
// bits of a double. Only the slots that the scope has are ever set or read.
using Values = std::array<int64_t, kMaxSlots>;

// The names that some expressions share.
class Scope {
 public:
  const std::vector<std::string>& names() const { return names_; }
  std::optional<size_t> find(std::string_view name) const;

  // Returns its slot. Throws std::invalid_argument if the scope has the name, or has no room.
  size_t add(std::string_view name);

 private:
  std::vector<std::string> names_;
};

// Generated text repeats many of its parts, so it is kept as a list of distinct operations.
class Expression {
 public:
  Expression(int64_t constant = 0) : constants_{constant} {}

  // Both throw std::invalid_argument unless the text leaves exactly one value. The first also
  // throws at a name that the scope lacks, and the second adds such a name.
  static Expression within(const Scope& scope, std::string_view postfix);
  static Expression extending(Scope& scope, std::string_view postfix);

  // Throws on overflow and on division by zero.
  int64_t operator()(const Values& values) const {
    if (!operations_.empty()) return evaluate(values);
    return result_.source == kConstant ? constants_[result_.index] : values[result_.index];
  }

  // The slot, if the whole expression is one name.
  std::optional<size_t> only_slot() const;

  template <typename Predicate>
  bool reads_only(Predicate allows_slot) const {
    const auto allows = [&](Term term) { return term.source != kSlot || allows_slot(term.index); };
    for (const Operation& operation : operations_) {
      if (!allows(operation.left) || !allows(operation.right)) return false;
    }
    return allows(result_);
  }

 private:
  enum class Op { kAdd, kSubtract, kMultiply, kDivide, kModulo, kMin, kMax };  // `apply` ranks them
  enum Source : uint32_t { kConstant, kSlot, kEarlier };
  struct Term {
    Source source;
    uint32_t index;  // among the constants, the slots or the operations

    bool operator==(Term other) const { return source == other.source && index == other.index; }
  };
  struct Operation {
    Op op;
    Term left, right;

    bool operator==(const Operation& other) const {
      return op == other.op && left == other.left && right == other.right;
    }
  };
  static constexpr size_t kMaxDepth = 32;

  template <typename SlotOf>
  static Expression parse(std::string_view postfix, SlotOf slot_of);
  static std::optional<Op> op_of(std::string_view word);
  static int64_t apply(Op op, int64_t left, int64_t right);
  int64_t evaluate(const Values& values) const;

  std::vector<int64_t> constants_;
  std::vector<Operation> operations_;
  Term result_{kConstant, 0};
};

}  // namespace precast
