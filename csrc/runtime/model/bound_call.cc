#include "model/bound_call.h"

#include <algorithm>

#include "core/address.h"
#include "core/dtype.h"

namespace precast::model {
namespace {

// How many elements lie from the array's first to its last, or more than any buffer has.
int64_t extent_of(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  for (const int64_t size : shape) require(size >= 0, "an operand has a negative size");
  if (std::count(shape.begin(), shape.end(), 0)) return 0;
  int64_t extent = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t stride = strides.empty() ? extent : strides[axis];
    int64_t reach;
    if (stride < 0 || __builtin_mul_overflow(shape[axis] - 1, stride, &reach) ||
        __builtin_add_overflow(extent, reach, &extent)) {
      return INT64_MAX;
    }
  }
  return extent;
}

}  // namespace

std::shared_ptr<const Binding> Binder::bind(const Call& call, Weight weight) {
  const Pack& pack = *contents_.pack;
  const Operator& row =
      find_operator(pack, pack.operators, call.operator_name, call.attributes, site_.facts);
  GivenSizes given;
  for (const Setting& size : call.sizes) given.emplace_back(size.name, size.value(sizes));
  std::shared_ptr<const Binding>& binding = known_[{&row, given, weight}];
  if (binding) return binding;
  BindingOptions options;
  options.offers_prepared = weight != Weight::kPlain;
  options.needs_prepared = weight == Weight::kPrepared;
  binding = std::make_shared<Binding>(contents_.pack, row, site_.device, given, options,
                                      site_.load_matmul);
  require(binding->interface().open_sizes.empty(), "a call lacks a size");
  return binding;
}

View::View(const Operand& operand, const Values& values, const Argument& argument,
           const Sizes& sizes, const Region& region)
    : base(region.base), dtype(region.dtype) {
  for (const Expression& axis : operand.shape) shape.push_back(axis(values));
  for (const Expression& stride : argument.strides) strides.push_back(stride(sizes));
  require(strides.empty() || strides.size() == shape.size(), "an operand lacks a stride");
  require(region.may_be_written || !operand.is_written(), "a call writes what it may only read");
  require(operand.dtype == kAnyType || operand.dtype == dtype, "an operand has another type");
  const int64_t element_bytes = dtype_bits(dtype) / 8, count = region.bytes / element_bytes;
  const int64_t first = argument.offset(sizes);
  require(first >= 0 && first <= count && extent_of(shape, strides) <= count - first,
          "an operand lies beyond its buffer");
  offset = region.offset + first * element_bytes;
}

std::vector<const Argument*> arguments_of(const Call& call, bool is_prepared) {
  std::vector<const Argument*> arguments;
  for (const Argument& own : call.arguments) {
    arguments.push_back(&own);
    for (const Argument& other : call.prepared) {
      if (is_prepared && other.name == own.name) arguments.back() = &other;
    }
  }
  return arguments;
}

// A call's arguments, as the C ABI has them.
class BoundCall::Arguments {
 public:
  Arguments(const BoundCall& call, const int64_t* bases) {
    const size_t count = call.operands_.size();
    for (size_t at = 0; at < count; ++at) {
      const std::optional<View>& view = call.operands_[at];
      operands_[at] = view ? &tensors_[at] : nullptr;
      if (!view) continue;
      tensors_[at] = {reinterpret_cast<void*>(bases[view->base] + view->offset), view->shape.data(),
                      view->strides.empty() ? nullptr : view->strides.data(),
                      static_cast<int32_t>(view->shape.size()), view->dtype};
    }
    const std::vector<precast_scalar>& scalars = call.scalars_;
    args = {sizeof args, operands_, count, scalars.data(), scalars.size(), nullptr, 0, nullptr};
  }
  Arguments(const Arguments&) = delete;

  precast_operator_args args;

 private:
  precast_tensor tensors_[kMaxOperands];
  const precast_tensor* operands_[kMaxOperands];
};

BoundCall::BoundCall(std::shared_ptr<const Binding> binding, const Call& call, const Sizes& sizes,
                     const std::vector<Region>& regions, const std::optional<Region>& laid_out)
    : binding_(std::move(binding)), failure_(call.failure) {
  const Interface& interface = binding_->interface();
  const std::vector<Operand>& operands = interface.operands;
  operands_.resize(operands.size());
  for (const Argument* argument : arguments_of(call, laid_out.has_value())) {
    const auto is_named = [&](const Operand& item) { return item.name == argument->name; };
    const auto operand = std::find_if(operands.begin(), operands.end(), is_named);
    require(operand != operands.end(), "a call has an operand that its operator lacks");
    std::optional<View>& view = operands_[operand - operands.begin()];
    if (laid_out && argument == &call.prepared.front()) {
      view.emplace(*operand, interface.settled, Argument{}, sizes, *laid_out);
    } else {
      view.emplace(*operand, interface.settled, *argument, sizes, regions[argument->buffer]);
    }
  }
  for (const Setting& scalar : call.scalars) scalars_.push_back({scalar.value(sizes)});
  if (failure_.empty()) return;
  require(scalars_.size() == 1 && !operands_.empty() && operands_.back() &&
              operands_.back()->shape.size() == 1 && operands_.back()->strides.empty(),
          "a call with a failure is no check");
}

int64_t BoundCall::scratch_bytes(const int64_t* bases) const {
  const Arguments arguments(*this, bases);
  const precast::Call call(binding_->interface(), arguments.args, precast::Call::Purpose::kQuery);
  return call.is_empty ? 0 : binding_->decide(call).workspace_bytes;
}

void BoundCall::run(const Device& device, const int64_t* bases, int64_t scratch,
                    int64_t scratch_bytes, void* stream) const {
  Arguments arguments(*this, bases);
  arguments.args.workspace = reinterpret_cast<void*>(scratch);
  arguments.args.workspace_bytes = scratch_bytes;
  arguments.args.stream = stream;
  if (failure_.empty()) {
    binding_->run(arguments.args);
  } else {
    check(device, arguments.args);
  }
}

void BoundCall::check(const Device& device, precast_operator_args args) const {
  const precast_scalar stops{device.is_capturing(args.stream)};
  args.scalars = &stops;
  binding_->run(args);
  if (stops.integer) return;
  const precast_tensor& flags = *args.operands[args.operand_count - 1];
  const auto found = device.read(address_of(flags.data), flags.shape[0], args.stream);
  if (std::count(found.begin(), found.end(), 0) < flags.shape[0]) {
    fail(PRECAST_INPUT_ERROR, failure_);
  }
}

}  // namespace precast::model
