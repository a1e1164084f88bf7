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

class Expression {
 public:
  Expression(int64_t constant = 0) : tokens_{{Op::kConstant, constant}} {}

  // Both throw std::invalid_argument unless the text leaves exactly one value. The first also
  // throws at a name that the scope lacks, and the second adds such a name.
  static Expression within(const Scope& scope, std::string_view postfix);
  static Expression extending(Scope& scope, std::string_view postfix);

  // Throws on overflow and on division by zero.
  int64_t operator()(const Values& values) const {
    if (tokens_.size() > 1) return evaluate(values);
    const Token& token = tokens_.front();
    return token.op == Op::kConstant ? token.operand : values[token.operand];
  }

  // The slot, if the whole expression is one name.
  std::optional<size_t> only_slot() const;

  template <typename Predicate>
  bool reads_only(Predicate allows_slot) const {
    for (const Token& token : tokens_) {
      if (token.op == Op::kSlot && !allows_slot(static_cast<size_t>(token.operand))) return false;
    }
    return true;
  }

 private:
  enum class Op { kConstant, kSlot, kAdd, kSubtract, kMultiply, kDivide, kModulo, kMin, kMax };
  struct Token {
    Op op;
    int64_t operand;  // a constant or a slot
  };
  static constexpr size_t kMaxDepth = 32;

  template <typename SlotOf>
  static Expression parse(std::string_view postfix, SlotOf slot_of);
  static std::optional<Token> nameless_token(std::string_view word);
  static int64_t apply(Op op, int64_t left, int64_t right);
  int64_t evaluate(const Values& values) const;

  std::vector<Token> tokens_;
};

}  // namespace precast
