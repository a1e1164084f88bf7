// precast._native: a thin binding over the C ABI. Addresses and streams cross as integers.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "array.h"
#include "errors.h"
#include "private_api.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace precast::python {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

class Pack {
 public:
  explicit Pack(const char* path) {
    precast_pack* opened;
    check(precast_pack_open(path, &opened));
    handle.reset(opened);
  }
  std::unique_ptr<precast_pack, void (*)(precast_pack*)> handle{nullptr, precast_pack_close};
};

class Plan {
 public:
  Plan(const Pack& pack, const char* dtype, int64_t n, int64_t k, int32_t group_size,
       int32_t group_offset, int32_t activation, int32_t device, uint64_t options,
       const char* schedule, int64_t split)
      : n_(n), device_(device) {
    const precast_weight_desc desc{sizeof desc,  dtype,      n,      k,      group_size,
                                   group_offset, activation, device, options};
    precast_plan* created;
    check(schedule
              ? precast_private_plan_pinned(pack.handle.get(), &desc, schedule, split, &created)
              : precast_plan_create(pack.handle.get(), &desc, &created));
    handle_.reset(created);
  }

  size_t prepared_bytes() const { return precast_prepared_bytes(handle_.get()); }

  void prepare(uintptr_t codes, uintptr_t scales, int64_t scale_dtype, uintptr_t zeros,
               uintptr_t prepared, uintptr_t stream) const {
    const precast_prepare_args args{sizeof args,    pointer(codes),    pointer(scales),
                                    pointer(zeros), pointer(prepared), pointer(stream),
                                    scale_dtype};
    check(precast_prepare(handle_.get(), &args));
  }

  // `allocate(shape, strides, like)` returns a new array of x's kind and dtype.
  // A `stream` of None is x's current one.
  py::object matmul(uintptr_t prepared, py::handle x, py::handle bias, py::object out,
                    py::handle allocate, py::handle like, py::handle stream) const {
    const Array x_array(x, "x", device_);
    precast_matmul_args args{};
    args.struct_size = sizeof args;
    args.prepared = pointer(prepared);
    args.x = x_array.tensor();
    check(precast_workspace_bytes(handle_.get(), &args, &args.workspace_bytes));
    args.stream = stream.is_none() ? x_array.current_stream() : pointer(stream.cast<uintptr_t>());

    std::optional<Array> bias_array;
    if (!bias.is_none()) args.bias = bias_array.emplace(bias, "bias", device_).tensor();
    if (out.is_none()) out = allocate_output(allocate, like, *args.x);
    const Array out_array(out, "out", device_);
    args.y = out_array.tensor();
    py::object workspace;
    if (args.workspace_bytes) {
      workspace = allocate(py::make_tuple(args.workspace_bytes / 2), py::make_tuple(1), like);
      args.workspace = Array(workspace, "workspace", device_).tensor()->data;
    }
    precast_status status;
    {
      const py::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
      status = precast_matmul(handle_.get(), &args);
    }
    check(status);
    return out;
  }

  // The same call on contiguous matrices that belong to no array library.
  void matmul_addresses(uintptr_t prepared, uintptr_t x, uintptr_t bias, uintptr_t y, int64_t m,
                        int64_t k, int32_t dtype, uintptr_t workspace, size_t workspace_bytes,
                        uintptr_t stream) const {
    const int64_t x_shape[] = {m, k}, y_shape[] = {m, n_};
    const precast_tensor x_tensor{pointer(x), x_shape, nullptr, 2, dtype};
    const precast_tensor y_tensor{pointer(y), y_shape, nullptr, 2, dtype};
    const precast_tensor bias_tensor{pointer(bias), &n_, nullptr, 1, dtype};
    precast_matmul_args args{};
    args.struct_size = sizeof args;
    args.prepared = pointer(prepared);
    args.x = &x_tensor;
    args.bias = bias ? &bias_tensor : nullptr;
    args.y = &y_tensor;
    args.workspace = pointer(workspace);
    args.workspace_bytes = workspace_bytes;
    args.stream = pointer(stream);
    check(precast_matmul(handle_.get(), &args));
  }

  py::dict explain(int64_t m) const {
    precast_private_choice choice;
    check(precast_private_explain(handle_.get(), m, &choice));
    return py::dict("kernel"_a = choice.kernel, "schedule"_a = choice.schedule,
                    "split"_a = choice.split, "architecture"_a = choice.architecture,
                    "origin"_a = choice.origin, "tuned_gpu"_a = choice.tuned_gpu,
                    "tuned_m"_a = choice.tuned_m);
  }

  void compare(int64_t y, int64_t m, int64_t bounds, int64_t m_period, int64_t n_period,
               int64_t report, uintptr_t stream) const {
    const precast_private_comparison comparison{y, m, bounds, m_period, n_period, report};
    check(precast_private_compare(handle_.get(), &comparison, pointer(stream)));
  }

 private:
  py::object allocate_output(py::handle allocate, py::handle like, const precast_tensor& x) const {
    py::tuple shape(x.ndim), strides(x.ndim);
    int64_t stride = 1;
    for (int axis = x.ndim - 1; axis >= 0; --axis) {
      const int64_t size = axis + 1 < x.ndim ? x.shape[axis] : n_;
      shape[axis] = size;
      strides[axis] = stride;
      stride *= std::max<int64_t>(size, 1);
    }
    return allocate(shape, strides, like);
  }

  std::unique_ptr<precast_plan, void (*)(precast_plan*)> handle_{nullptr, precast_plan_destroy};
  int64_t n_;
  int device_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("version") = PRECAST_VERSION;
  module.def("has_exchange_api", &has_exchange_api);
  py::class_<Pack>(module, "Pack")
      .def(py::init<const char*>())
      .def("description",
           [](const Pack& pack) { return precast_private_description(pack.handle.get()); })
      .def("verify", [](const Pack& pack) { check(precast_private_verify(pack.handle.get())); });
  py::class_<Plan>(module, "Plan")
      .def(py::init<const Pack&, const char*, int64_t, int64_t, int32_t, int32_t, int32_t, int32_t,
                    uint64_t, const char*, int64_t>())
      .def("prepared_bytes", &Plan::prepared_bytes)
      .def("prepare", &Plan::prepare)
      .def("matmul", &Plan::matmul)
      .def("matmul_addresses", &Plan::matmul_addresses)
      .def("explain", &Plan::explain)
      .def("compare", &Plan::compare);
}

}  // namespace precast::python
