#include "core/expression.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "core/error.h"

namespace precast {

std::optional<size_t> Scope::find(std::string_view name) const {
  const auto found = std::find(names_.begin(), names_.end(), name);
  if (found == names_.end()) return std::nullopt;
  return found - names_.begin();
}

size_t Scope::add(std::string_view name) {
  const bool is_name = !name.empty() && (std::isalpha(name.front() & 0x7F) || name.front() == '_');
  if (!is_name) throw std::invalid_argument("an expression has an unknown word");
  if (find(name)) throw std::invalid_argument("two things have one name");
  if (names_.size() == kMaxSlots) throw std::invalid_argument("there are too many names");
  names_.emplace_back(name);
  return names_.size() - 1;
}

std::optional<Expression::Token> Expression::nameless_token(std::string_view word) {
  int64_t constant = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), constant);
  if (error == std::errc() && end == word.data() + word.size()) {
    return Token{Op::kConstant, constant};
  }
  static constexpr std::pair<std::string_view, Op> kOperators[] = {
      {"+", Op::kAdd},    {"-", Op::kSubtract}, {"*", Op::kMultiply}, {"/", Op::kDivide},
      {"%", Op::kModulo}, {"min", Op::kMin},    {"max", Op::kMax}};
  for (const auto& [symbol, op] : kOperators) {
    if (word == symbol) return Token{op, 0};
  }
  return std::nullopt;
}

template <typename SlotOf>
Expression Expression::parse(std::string_view postfix, SlotOf slot_of) {
  Expression parsed;
  parsed.tokens_.clear();
  size_t depth = 0;
  while (!postfix.empty()) {
    const std::string_view word = postfix.substr(0, postfix.find(' '));
    postfix.remove_prefix(std::min(word.size() + 1, postfix.size()));
    const std::optional<Token> nameless = nameless_token(word);
    const Token token =
        nameless ? *nameless : Token{Op::kSlot, static_cast<int64_t>(slot_of(word))};
    const bool pushes = token.op == Op::kConstant || token.op == Op::kSlot;
    if (pushes ? depth == kMaxDepth : depth < 2) {
      throw std::invalid_argument("an expression is unbalanced");
    }
    depth = pushes ? depth + 1 : depth - 1;
    parsed.tokens_.push_back(token);
  }
  if (depth != 1) throw std::invalid_argument("an expression is unbalanced");
  return parsed;
}

Expression Expression::within(const Scope& scope, std::string_view postfix) {
  return parse(postfix, [&](std::string_view name) {
    if (const std::optional<size_t> slot = scope.find(name)) return *slot;
    throw std::invalid_argument("an expression has an unknown word: " + std::string(name));
  });
}

Expression Expression::extending(Scope& scope, std::string_view postfix) {
  return parse(postfix, [&](std::string_view name) {
    const std::optional<size_t> slot = scope.find(name);
    return slot ? *slot : scope.add(name);
  });
}

std::optional<size_t> Expression::only_slot() const {
  if (tokens_.size() != 1 || tokens_.front().op != Op::kSlot) return std::nullopt;
  return tokens_.front().operand;
}

int64_t Expression::apply(Op op, int64_t left, int64_t right) {
  int64_t result = 0;
  bool failed = false;
  switch (op) {
    case Op::kAdd: failed = __builtin_add_overflow(left, right, &result); break;
    case Op::kSubtract: failed = __builtin_sub_overflow(left, right, &result); break;
    case Op::kMultiply: failed = __builtin_mul_overflow(left, right, &result); break;
    case Op::kMin: return std::min(left, right);
    case Op::kMax: return std::max(left, right);
    default:
      failed = right <= 0;
      if (failed) break;
      const int64_t remainder = left % right;
      if (op == Op::kModulo) return remainder < 0 ? remainder + right : remainder;
      return left / right - (remainder < 0);
  }
  if (failed) {
    fail(PRECAST_INPUT_ERROR, "the sizes or strides are beyond what a kernel can address (", left,
         " and ", right, " cannot be combined): split the problem into smaller ones");
  }
  return result;
}

int64_t Expression::evaluate(const Values& values) const {
  std::array<int64_t, kMaxDepth> stack;
  size_t depth = 0;
  for (const Token& token : tokens_) {
    if (token.op == Op::kConstant) {
      stack[depth++] = token.operand;
    } else if (token.op == Op::kSlot) {
      stack[depth++] = values[token.operand];
    } else {
      --depth;
      stack[depth - 1] = apply(token.op, stack[depth - 1], stack[depth]);
    }
  }
  return stack[0];
}

}  // namespace precast
