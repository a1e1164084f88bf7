#include "core/operator.h"

namespace precast {
namespace {

constexpr int64_t kMaxVariants = 65535;

MatmulStep read_matmul(Reader& in) { return {in.text(), in.text(), in.text(), in.integer(1)}; }

// Orders a step's values as its kernel's slots are.
std::vector<Expression> values_for(const Kernel& kernel, const Step& step) {
  std::vector<Expression> values;
  for (const std::string& name : kernel.scope.names()) {
    const std::optional<size_t> given = step.names.find(name);
    if (!given) throw std::invalid_argument("a step gives no value to " + name);
    values.push_back(step.values[*given]);
  }
  return values;
}

Step read_step(Reader& in, const Signature& signature, const std::vector<Kernel>& kernels) {
  Step step;
  step.kernel = in.optional([&] { return &kernels[in.index_into(kernels)]; }).value_or(nullptr);
  step.matmul = in.optional([&] { return read_matmul(in); });
  step.values = in.table([&] {
    step.names.add(in.view());
    return Expression::within(signature.scope, in.view());
  });
  step.dependent = Expression::within(signature.scope, in.view());
  step.is_spread = in.flag();
  if ((step.kernel != nullptr) == step.matmul.has_value()) {
    throw std::invalid_argument("a step must be either a launch or a matmul");
  }
  if (step.kernel) {
    step.values = values_for(*step.kernel, step);
    step.names = {};
  }
  return step;
}

Variant read_variant(Reader& in, const Signature& signature, const std::vector<Kernel>& kernels) {
  const auto expression = [&] { return Expression::within(signature.scope, in.view()); };
  Variant variant;
  variant.name = in.text();
  in.view();  // its source
  in.view();  // and that source's hash
  variant.unfit = expression();
  variant.needs = in.text();
  variant.cost = expression();
  variant.scratch = expression();
  variant.steps = in.table([&] { return read_step(in, signature, kernels); });
  variant.prepared = in.table([&] { return read_replacement(in, signature); });
  expression();  // the cost of a copy, which only the caller can weigh
  return variant;
}

std::vector<int64_t> read_case(Reader& in, const Signature& signature) {
  std::vector<int64_t> sizes = in.table([&] { return in.integer(); });
  if (sizes.size() != signature.sizes.size()) throw std::invalid_argument("a case lacks a size");
  return sizes;
}

Record read_record(Reader& in, const Signature& signature, int64_t variant_count) {
  Record record;
  record.device = in.text();
  record.processors = in.integer();
  record.sizes = read_case(in, signature);
  record.variant = in.integer(0, variant_count - 1);
  record.is_current = in.flag();
  return record;
}

}  // namespace

Operator::Operator(Reader& in, const std::vector<Kernel>& kernels)
    : architecture(read_architecture(in)),
      signature(read_signature(in)),
      kernels_(&kernels),
      variant_count_(in.integer(0, kMaxVariants)),
      encoded_variants_(in.view()) {
  records = in.table([&] { return read_record(in, signature, variant_count_); });
  in.table([&] { return read_case(in, signature); });  // the catalog's cases
  in.view();                                           // the checks
  in.view();                                           // the attributes of its records
}

const std::vector<Variant>& Operator::variants() const {
  const std::lock_guard lock(deferred_->mutex);
  if (!deferred_->variants) {
    Reader in(encoded_variants_);
    std::vector<Variant> all;
    for (int64_t index = 0; index < variant_count_; ++index) {
      all.push_back(read_variant(in, signature, *kernels_));
    }
    deferred_->variants = std::move(all);
  }
  return *deferred_->variants;
}

std::vector<Operator> read_operators(Reader& in, const std::vector<Kernel>& kernels) {
  return in.table([&] { return Operator(in, kernels); });
}

}  // namespace precast
