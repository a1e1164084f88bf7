#include "routines.h"

#include <pybind11/stl.h>

#include "errors.h"

namespace py = pybind11;

namespace precast::python {
namespace {

constexpr int kResidual = 1, kGate = 2;

// A launch blocks while the stream's queue is full.
template <typename Launch>
void launch_unlocked(Launch launch) {
  precast_status status;
  {
    const py::gil_scoped_release unlocked;
    status = launch();
  }
  check(status);
}

int64_t evaluate(const char* postfix) {
  int64_t value;
  check(precast_private_evaluate(postfix, &value));
  return value;
}

}  // namespace

Sequence::Sequence(const precast_pack* pack, int device, size_t address_count,
                   const std::vector<Launch>& launches) {
  std::vector<std::vector<precast_private_value>> values(launches.size());
  std::vector<precast_private_launch> rows;
  for (const auto& [kernel, pairs, dependent] : launches) {
    auto& own = values[rows.size()];
    for (const auto& [address, constant] : pairs) own.push_back({address, constant});
    rows.push_back({kernel, own.data(), own.size(), dependent});
  }
  const precast_private_sequence_desc desc{device, address_count, rows.data(), rows.size()};
  precast_private_sequence* created;
  check(precast_private_sequence_create(pack, &desc, &created));
  handle_.reset(created);
}

void Sequence::run(const std::vector<int64_t>& addresses, uintptr_t stream) const {
  launch_unlocked([&] {
    return precast_private_sequence_run(handle_.get(), addresses.data(), addresses.size(),
                                        reinterpret_cast<void*>(stream));
  });
}

Product::Product(const precast_plan* plan, std::array<int64_t, 3> sizes, int32_t dtype,
                 int64_t epilogue, int operand_kind, int64_t bias_offset)
    : plan_(plan),
      x_{{sizes[0], sizes[2]}, {sizes[2], 1}},
      y_{{sizes[0], sizes[1]}, {sizes[1], 1}},
      dtype_(dtype),
      epilogue_(epilogue),
      operand_kind_(operand_kind),
      bias_offset_(bias_offset) {
  const precast_tensor x = matrix(0, x_);  // all aligned addresses need the same
  precast_matmul_args args{};
  args.struct_size = sizeof args;
  args.x = &x;
  check(precast_workspace_bytes(plan_, &args, &scratch_bytes_));
}

precast_tensor Product::matrix(int64_t address, const Rows& rows) const {
  return {reinterpret_cast<void*>(address), rows.shape.data(), rows.strides.data(), 2, dtype_};
}

void Product::run(const std::vector<int64_t>& addresses, uintptr_t stream) const {
  const size_t count = operand_kind_ ? 6 : 5;
  if (addresses.size() != count) {
    raise(PRECAST_INPUT_ERROR, std::to_string(addresses.size()) + " addresses were given: pass " +
                                   std::to_string(count));
  }
  const int64_t weight = addresses[2];
  const precast_tensor y = matrix(addresses[0], y_), x = matrix(addresses[1], x_);
  const precast_tensor operand = matrix(addresses[3], y_);
  const precast_tensor bias{reinterpret_cast<void*>(weight + bias_offset_), &y_.shape[1],
                            &y_.strides[1], 1, dtype_};
  precast_matmul_args args{};
  args.struct_size = sizeof args;
  args.prepared = reinterpret_cast<void*>(weight);
  args.x = &x;
  args.y = &y;
  args.bias = addresses[count - 2] ? &bias : nullptr;
  args.epilogue = epilogue_;
  args.residual = operand_kind_ == kResidual ? &operand : nullptr;
  args.gate = operand_kind_ == kGate ? &operand : nullptr;
  args.workspace = reinterpret_cast<void*>(addresses[count - 1]);
  args.workspace_bytes = scratch_bytes_;
  args.stream = reinterpret_cast<void*>(stream);
  launch_unlocked([&] { return precast_matmul(plan_, &args); });
}

void define_routines(py::module_& module) {
  module.def("evaluate", &evaluate);
  py::class_<Sequence>(module, "Sequence").def("run", &Sequence::run);
  py::class_<Product>(module, "Product")
      .def("scratch_bytes", &Product::scratch_bytes)
      .def("run", &Product::run);
}

}  // namespace precast::python
