// A row of a pack's table of operators. spec/operator_table.py explains the fields.
#pragma once

#include <memory>
#include <mutex>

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
  Expression dependent;
  bool is_spread;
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

class Operator {
 public:
  // The reader's bytes must live until `variants` has been called, and the kernels for good.
  Operator(Reader& in, const std::vector<Kernel>& kernels);

  // They are most of a pack's index, so they are read on first use. Throws as a Reader does.
  const std::vector<Variant>& variants() const;

  Architecture architecture;
  Signature signature;
  std::vector<Record> records;

 private:
  struct Deferred {
    std::mutex mutex;
    std::optional<std::vector<Variant>> variants;
  };

  const std::vector<Kernel>* kernels_;
  int64_t variant_count_;
  std::string_view encoded_variants_;
  std::unique_ptr<Deferred> deferred_ = std::make_unique<Deferred>();
};

std::vector<Operator> read_operators(Reader& in, const std::vector<Kernel>& kernels);

}  // namespace precast
