// Postfix integer expressions over a call's variables, such as "N 31 + 32 /".
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace precast {

// What tells a family's preparation kernels which of its formats they read.
// clang-format off
#define PRECAST_SETTINGS(V)                                                                 \
  V(setting0) V(setting1) V(setting2) V(setting3) V(setting4) V(setting5) V(setting6)       \
  V(setting7) V(setting8) V(setting9) V(setting10) V(setting11) V(setting12) V(setting13)   \
  V(setting14) V(setting15)

// The sizes and addresses that a launch of a routine hands its kernel.
#define PRECAST_VALUES(V)                                                                   \
  V(value0) V(value1) V(value2) V(value3) V(value4) V(value5) V(value6) V(value7)           \
  V(value8) V(value9) V(value10) V(value11) V(value12) V(value13) V(value14) V(value15)     \
  V(value16) V(value17) V(value18) V(value19) V(value20) V(value21) V(value22) V(value23)   \
  V(value24) V(value25) V(value26) V(value27) V(value28) V(value29) V(value30) V(value31)

// Every name that a pack may use. Addresses and dtypes are integers too, and strides count bytes.
#define PRECAST_VARIABLES(V)                                                                \
  V(M) V(N) V(K) V(split) V(processors) V(dependent) V(weight)                              \
  V(x) V(x_stride) V(x_dtype) V(x_scale) V(x_scale_stride) V(x_scale_group_stride)          \
  V(y) V(y_stride) V(y_dtype) V(y_scale) V(bias) V(bias_stride) V(bias_dtype)               \
  V(epilogue) V(operand) V(operand_stride) V(operand_kind)                                  \
  V(positions) V(width) V(groups) V(group_size) V(group_offset) V(block_rows)               \
  V(codes) V(scales) V(scale_dtype) V(zeros) V(float_zeros) V(offsets) V(table)             \
  V(global_scale) V(column_order)                                                           \
  V(outer_stride) V(middle_stride) V(column_stride) V(middle_rows) V(inner_rows)            \
  V(bounds) V(report) V(m_period) V(n_period) PRECAST_SETTINGS(V) PRECAST_VALUES(V)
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
