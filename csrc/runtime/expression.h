// Postfix integer expressions over a call's variables, such as "N 31 + 32 /".
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace precast {

// Every name that a pack may use. Addresses are integers too, and strides count elements.
// clang-format off
#define PRECAST_VARIABLES(V)                                                               \
  V(M) V(N) V(K) V(split) V(processors) V(group_size) V(group_offset) V(groups)            \
  V(dependent) V(x) V(x_stride) V(weight) V(bias) V(bias_stride) V(y) V(y_stride)          \
  V(codes) V(scales) V(zeros) V(scale_dtype)                                               \
  V(outer_stride) V(middle_stride) V(column_stride) V(middle_rows) V(inner_rows)           \
  V(bounds) V(report) V(m_period) V(n_period)
// clang-format on

struct Variables {
#define PRECAST_FIELD(name) int64_t name = 0;
  PRECAST_VARIABLES(PRECAST_FIELD)
#undef PRECAST_FIELD
};

class Expression {
 public:
  // Throws std::invalid_argument unless the text leaves exactly one value.
  explicit Expression(std::string_view postfix = "0");

  // Throws on overflow and on division by zero.
  int64_t operator()(const Variables& variables) const;

 private:
  enum class Op { kConstant, kVariable, kAdd, kSubtract, kMultiply, kDivide, kModulo, kMin, kMax };
  struct Token {
    Op op;
    int64_t constant;
    int64_t Variables::* variable;
  };
  static constexpr size_t kMaxDepth = 32;

  static Token parse_token(std::string_view word);
  static int64_t apply(Op op, int64_t left, int64_t right);

  std::vector<Token> tokens_;
};

}  // namespace precast
