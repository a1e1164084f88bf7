// The arrays of one matmul, checked against the layer and against each other.
#pragma once

#include "core/tensor.h"
#include "matmul/layer.h"

namespace precast {

// Strides of 0 broadcast.
struct Scales {
  int64_t address = 0, stride = 0, group_stride = 0;
};

struct Bias {
  int64_t address = 0, stride = 0, dtype = 0;
};

// The residual or the gate. The kinds are those that the kernels know.
struct EpilogueOperand {
  enum Kind { kNone = 0, kResidual = 1, kGate = 2 } kind = kNone;
  int64_t address = 0, stride = 0;
};

// Does not look at x's address, which a query for the workspace may leave out.
Rows read_x(const Layer& layer, const precast_tensor& x);

class Operands {
 public:
  Operands(const Layer& layer, const precast_matmul_args& args);

  // The address of the workspace, once it is known to hold `needed` bytes of its own.
  int64_t workspace(int64_t needed) const;

  const Rows x, y;
  Bias bias;
  Scales x_scale;
  EpilogueOperand operand;

 private:
  void check_result_type() const;
  void check_output() const;
  void read_bias(const precast_tensor& tensor);
  void read_x_scale(const precast_tensor& tensor);
  void check_epilogue() const;
  void read_operand(const precast_tensor& tensor, EpilogueOperand::Kind kind, const char* name);

  const Layer& layer_;
  const precast_matmul_args& args_;
  Span weight_span_, bias_span_, x_scale_span_, operand_span_;
};

}  // namespace precast
