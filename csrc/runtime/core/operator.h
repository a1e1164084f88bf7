// A row of a pack's table of operators. spec/operator_table.py explains the fields.
#pragma once

#include "core/kernel.h"
#include "core/signature.h"

namespace precast {

struct MatmulStep {
  std::string weight, activation, schedule;
  int64_t split;
};

struct Step {
  const Kernel* kernel;  // null for a matmul
  std::optional<MatmulStep> matmul;
  // What the step gives to each name of its kernel, in the order of their slots, or to each of the
  // matmul's `names`. These are expressions in the signature's scope.
  std::vector<Expression> values;
  Scope names;
  bool is_dependent;
};

struct Variant {
  std::string name, needs;
  Expression unfit, cost, scratch;
  std::vector<Step> steps;
  std::vector<Operand> prepared;
};

struct Record {
  std::string device;
  int64_t processors;
  std::vector<int64_t> sizes;
  size_t variant;
  bool is_current;
};

struct Operator {
  Architecture architecture;
  Signature signature;
  std::vector<Variant> variants;
  std::vector<Record> records;
};

std::vector<Operator> read_operators(Reader& in, const std::vector<Kernel>& kernels);

}  // namespace precast
