#include "core/expression.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <memory>
#include <utility>

#include "core/error.h"

namespace precast {
namespace {

// So many items are searched for a repeat, which keeps the reading of any text linear.
constexpr size_t kRemembered = 256;
constexpr size_t kMostResultsOnStack = 1024;

std::optional<int64_t> constant_of(std::string_view word) {
  int64_t constant = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), constant);
  if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return constant;
}

[[noreturn, gnu::noinline]] void refuse(int64_t left, int64_t right) {
  fail(PRECAST_INPUT_ERROR, "the sizes or strides are beyond what a kernel can address (", left,
       " and ", right, " cannot be combined): split the problem into smaller ones");
}

// Adds the item, unless it is there already.
template <typename Item>
uint32_t place_in(std::vector<Item>& items, const Item& item) {
  const auto first = items.end() - std::min(items.size(), kRemembered);
  const size_t place = std::find(first, items.end(), item) - items.begin();
  if (place == items.size()) items.push_back(item);
  return static_cast<uint32_t>(place);
}

}  // namespace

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

std::optional<Expression::Op> Expression::op_of(std::string_view word) {
  static constexpr std::pair<std::string_view, Op> kOperators[] = {
      {"+", Op::kAdd},    {"-", Op::kSubtract}, {"*", Op::kMultiply}, {"/", Op::kDivide},
      {"%", Op::kModulo}, {"min", Op::kMin},    {"max", Op::kMax}};
  for (const auto& [symbol, op] : kOperators) {
    if (word == symbol) return op;
  }
  return std::nullopt;
}

template <typename SlotOf>
Expression Expression::parse(std::string_view postfix, SlotOf slot_of) {
  Expression parsed;
  parsed.constants_.clear();
  std::array<Term, kMaxDepth> stack;
  size_t depth = 0;
  while (!postfix.empty()) {
    const std::string_view word = postfix.substr(0, postfix.find(' '));
    postfix.remove_prefix(std::min(word.size() + 1, postfix.size()));
    Term term;
    if (const std::optional<int64_t> constant = constant_of(word)) {
      term = {kConstant, place_in(parsed.constants_, *constant)};
    } else if (const std::optional<Op> op = op_of(word)) {
      if (depth < 2) throw std::invalid_argument("an expression is unbalanced");
      depth -= 2;
      term = {kEarlier, place_in(parsed.operations_, {*op, stack[depth], stack[depth + 1]})};
    } else {
      term = {kSlot, static_cast<uint32_t>(slot_of(word))};
    }
    if (depth == kMaxDepth) throw std::invalid_argument("an expression is unbalanced");
    stack[depth++] = term;
  }
  if (depth != 1) throw std::invalid_argument("an expression is unbalanced");
  parsed.result_ = stack[0];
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
  if (result_.source != kSlot) return std::nullopt;
  return result_.index;
}

// A switch would jump through a table, which is much slower than these few comparisons.
[[gnu::always_inline]] inline int64_t Expression::apply(Op op, int64_t left, int64_t right) {
  if (op >= Op::kMin) return (op == Op::kMin) == (left < right) ? left : right;
  int64_t result = 0;
  bool failed = false;
  if (op < Op::kMultiply) {
    failed = op == Op::kAdd ? __builtin_add_overflow(left, right, &result)
                            : __builtin_sub_overflow(left, right, &result);
  } else if (op == Op::kMultiply) {
    failed = __builtin_mul_overflow(left, right, &result);
  } else if (right > 0) {
    const int64_t remainder = left % right;
    if (op == Op::kModulo) return remainder < 0 ? remainder + right : remainder;
    return left / right - (remainder < 0);
  } else {
    failed = true;
  }
  if (failed) refuse(left, right);
  return result;
}

int64_t Expression::evaluate(const Values& values) const {
  int64_t few[kMostResultsOnStack];
  std::unique_ptr<int64_t[]> many;
  if (operations_.size() > kMostResultsOnStack) many.reset(new int64_t[operations_.size()]);
  int64_t* next = many ? many.get() : few;
  const int64_t* const sources[] = {constants_.data(), values.data(), next};
  const auto value = [&](Term term) { return sources[term.source][term.index]; };
  for (const auto& [op, left, right] : operations_) *next++ = apply(op, value(left), value(right));
  return value(result_);
}

}  // namespace precast
