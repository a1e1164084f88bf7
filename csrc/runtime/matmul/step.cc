#include "matmul/step.h"

#include "core/dtype.h"
#include "matmul/plan.h"

namespace precast {
namespace {

// What a step must give values to. Its matrices are contiguous, and of the activation's type.
struct Arguments {
  const Expression *m, *n, *k, *x, *y, *weight, *bias, *epilogue, *residual, *gate;
};

Arguments arguments_of(const Step& step) {
  const auto given = [&](const char* name) {
    const std::optional<size_t> slot = step.names.find(name);
    if (!slot) throw std::invalid_argument(std::string("a matmul has no value for ") + name);
    return &step.values[*slot];
  };
  return {given("m"),      given("n"),    given("k"),        given("x"),        given("y"),
          given("weight"), given("bias"), given("epilogue"), given("residual"), given("gate")};
}

precast_weight_desc weight_of(const Step& step, const Arguments& arguments, const Values& settled) {
  precast_weight_desc desc{};
  desc.struct_size = sizeof desc;
  desc.dtype = step.matmul->weight.c_str();
  desc.n = (*arguments.n)(settled);
  desc.k = (*arguments.k)(settled);
  desc.activation = dtype_of_arrays(step.matmul->activation);
  if (step.dependent(settled)) desc.options = PRECAST_DEPENDENT_LAUNCH;
  return desc;
}

class LoadedMatmul final : public LoadedStep {
 public:
  LoadedMatmul(const std::shared_ptr<const Pack>& pack, const Device& device, const Step& step,
               const Arguments& arguments, const Values& settled)
      : arguments_(arguments),
        desc_(weight_of(step, arguments, settled)),
        plan_(pack, device, checked(desc_), Pin{step.matmul->schedule, step.matmul->split}) {}

  int64_t prepared_bytes() const override { return plan_.prepared_bytes(); }

  void prepare(int64_t weight, int64_t prepared, void* stream) const override {
    precast_prepare_args args{};
    args.codes = reinterpret_cast<const void*>(weight);
    args.prepared = reinterpret_cast<void*>(prepared);
    args.stream = stream;
    plan_.prepare(args);
  }

  int64_t workspace_bytes(const Values& values) const override {
    const int64_t shape[] = {(*arguments_.m)(values), desc_.k};
    return plan_.workspace_bytes(tensor(*arguments_.x, values, shape, 2));
  }

  void run(const Values& values, int64_t workspace, int64_t workspace_bytes,
           void* stream) const override {
    const int64_t m = (*arguments_.m)(values);
    const int64_t x_shape[] = {m, desc_.k}, y_shape[] = {m, desc_.n};
    const precast_tensor x = tensor(*arguments_.x, values, x_shape, 2);
    const precast_tensor y = tensor(*arguments_.y, values, y_shape, 2);
    const precast_tensor bias = tensor(*arguments_.bias, values, &desc_.n, 1);
    const precast_tensor residual = tensor(*arguments_.residual, values, y_shape, 2);
    const precast_tensor gate = tensor(*arguments_.gate, values, y_shape, 2);
    precast_matmul_args args{};
    args.prepared = reinterpret_cast<const void*>((*arguments_.weight)(values));
    args.x = &x;
    args.y = &y;
    args.bias = bias.data ? &bias : nullptr;
    args.residual = residual.data ? &residual : nullptr;
    args.gate = gate.data ? &gate : nullptr;
    args.epilogue = (*arguments_.epilogue)(values);
    args.workspace = reinterpret_cast<void*>(workspace);
    args.workspace_bytes = workspace_bytes;
    args.stream = stream;
    plan_.matmul(args);
  }

 private:
  precast_tensor tensor(const Expression& address, const Values& values, const int64_t* shape,
                        int32_t rank) const {
    return {reinterpret_cast<void*>(address(values)), shape, nullptr, rank, desc_.activation};
  }

  const Arguments arguments_;
  const precast_weight_desc desc_;
  const Plan plan_;
};

}  // namespace

MatmulLoader matmul_loader(const std::shared_ptr<const Pack>& pack, const Device& device) {
  return [pack, &device](const Step& step, const Values& settled) {
    Arguments arguments{};
    pack->examine([&] { arguments = arguments_of(step); });
    return std::make_unique<LoadedMatmul>(pack, device, step, arguments, settled);
  };
}

}  // namespace precast
