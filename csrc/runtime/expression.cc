#include "expression.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "error.h"

namespace precast {

Expression::Token Expression::parse_token(std::string_view word) {
  int64_t constant = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), constant);
  if (error == std::errc() && end == word.data() + word.size()) {
    return {Op::kConstant, constant, nullptr};
  }
  static constexpr std::pair<std::string_view, Op> kOperators[] = {
      {"+", Op::kAdd},    {"-", Op::kSubtract}, {"*", Op::kMultiply}, {"/", Op::kDivide},
      {"%", Op::kModulo}, {"min", Op::kMin},    {"max", Op::kMax}};
  for (const auto& [symbol, op] : kOperators) {
    if (word == symbol) return {op, 0, nullptr};
  }
#define PRECAST_MATCH(name) \
  if (word == #name) return {Op::kVariable, 0, &Variables::name};
  PRECAST_VARIABLES(PRECAST_MATCH)
#undef PRECAST_MATCH
  throw std::invalid_argument("an expression has an unknown word");
}

Expression::Expression(std::string_view postfix) {
  size_t depth = 0;
  while (!postfix.empty()) {
    const size_t length = std::min(postfix.find(' '), postfix.size());
    const Token token = parse_token(postfix.substr(0, length));
    postfix.remove_prefix(std::min(length + 1, postfix.size()));
    const bool pushes = token.op == Op::kConstant || token.op == Op::kVariable;
    if (pushes ? depth == kMaxDepth : depth < 2) {
      throw std::invalid_argument("an expression is unbalanced");
    }
    depth = pushes ? depth + 1 : depth - 1;
    tokens_.push_back(token);
  }
  if (depth != 1) throw std::invalid_argument("an expression is unbalanced");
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

int64_t Expression::operator()(const Variables& variables) const {
  std::array<int64_t, kMaxDepth> stack;
  size_t depth = 0;
  for (const Token& token : tokens_) {
    if (token.op == Op::kConstant) {
      stack[depth++] = token.constant;
    } else if (token.op == Op::kVariable) {
      stack[depth++] = variables.*token.variable;
    } else {
      --depth;
      stack[depth - 1] = apply(token.op, stack[depth - 1], stack[depth]);
    }
  }
  return stack[0];
}

}  // namespace precast
