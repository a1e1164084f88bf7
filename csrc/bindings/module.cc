// precast._native: a thin binding over the C ABI. Addresses and streams cross as integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "array.h"
#include "dtype.h"
#include "errors.h"
#include "private_api.h"
#include "routines.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace precast::python {
namespace {

template <typename Element = void>
Element* pointer(uintptr_t address) {
  return reinterpret_cast<Element*>(address);
}

// From a dict with the struct's fields. The result points into the dict's "dtype".
precast_weight_desc weight_desc(const py::dict& fields) {
  precast_weight_desc desc{};
  desc.struct_size = sizeof desc;
  desc.dtype = PyUnicode_AsUTF8(fields["dtype"].ptr());
  if (!desc.dtype) throw py::error_already_set();
  const auto read = [&](auto& field, const char* name) {
    field = fields[name].cast<std::remove_reference_t<decltype(field)>>();
  };
  read(desc.n, "n");
  read(desc.k, "k");
  read(desc.group_size, "group_size");
  read(desc.group_offset, "group_offset");
  read(desc.activation, "activation");
  read(desc.device, "device");
  read(desc.options, "options");
  read(desc.block_rows, "block_rows");
  read(desc.activation_group_size, "activation_group_size");
  read(desc.ordered_columns, "ordered_columns");
  return desc;
}

// A matrix in GPU memory that belongs to no array library.
struct Matrix {
  uintptr_t address;
  int32_t dtype;
  std::array<int64_t, 2> shape, strides;

  precast_tensor tensor() const {
    return {pointer(address), shape.data(), strides.data(), 2, dtype};
  }
};

class Pack {
 public:
  explicit Pack(const char* path) {
    precast_pack* opened;
    check(precast_pack_open(path, &opened));
    handle.reset(opened);
  }

  py::tuple resolve(const py::dict& fields) const {
    const precast_weight_desc desc = weight_desc(fields);
    precast_private_resolution found;
    check(precast_private_resolve(handle.get(), &desc, &found));
    return py::make_tuple(found.architecture, found.group_size, found.block_rows);
  }

  Sequence sequence(int device, size_t address_count,
                    const std::vector<Sequence::Launch>& launches) const {
    return {handle.get(), device, address_count, launches};
  }

  std::unique_ptr<precast_pack, void (*)(precast_pack*)> handle{nullptr, precast_pack_close};
};

class Plan {
 public:
  // The C ABI cannot see whether a weight's scales are all 1, so `integer_sums` vouches for that.
  Plan(const Pack& pack, const py::dict& fields, bool integer_sums, const char* schedule,
       int64_t split)
      : integer_sums_(integer_sums) {
    const precast_weight_desc desc = weight_desc(fields);
    n_ = desc.n;
    device_ = desc.device;
    x_holds_nibbles_ = desc.activation == PRECAST_INT4;
    precast_plan* created;
    check(schedule
              ? precast_private_plan_pinned(pack.handle.get(), &desc, schedule, split, &created)
              : precast_plan_create(pack.handle.get(), &desc, &created));
    handle_.reset(created);
  }

  size_t prepared_bytes() const { return precast_prepared_bytes(handle_.get()); }

  // `arrays` has the address of each array that the weight has, under its field's name.
  void prepare(const py::dict& arrays, int64_t scale_dtype, uintptr_t prepared,
               uintptr_t stream) const {
    const auto address = [&](const char* name) {
      return arrays.contains(name) ? arrays[name].cast<uintptr_t>() : 0;
    };
    precast_prepare_args args{};
    args.struct_size = sizeof args;
    args.codes = pointer(address("codes"));
    args.scales = pointer(address("scales"));
    args.zeros = pointer(address("zeros"));
    args.float_zeros = pointer<float>(address("float_zeros"));
    args.offsets = pointer<float>(address("offsets"));
    args.table = pointer<float>(address("table"));
    args.global_scale = pointer<float>(address("global_scale"));
    args.column_order = pointer<int32_t>(address("column_order"));
    args.scale_dtype = scale_dtype;
    args.prepared = pointer(prepared);
    args.stream = pointer(stream);
    check(precast_prepare(handle_.get(), &args));
  }

  // `allocate(shape, strides, dtypes[code])` returns a new array of x's kind, where the code is a
  // precast_dtype, or 0 for bytes. An `out_dtype` of 0 is unset, and a `stream` of None is x's.
  // `epilogue` is None, or a tuple of a precast_epilogue, the residual and the gate.
  py::object matmul(uintptr_t prepared, py::handle x, py::handle bias, py::object out,
                    py::handle x_scale, int32_t out_dtype, py::handle epilogue, py::handle allocate,
                    const py::tuple& dtypes, py::handle stream) const {
    const Array x_array(x, "x", device_, x_holds_nibbles_);
    precast_matmul_args args{};
    args.struct_size = sizeof args;
    args.prepared = pointer(prepared);
    args.x = x_array.tensor();
    check(precast_workspace_bytes(handle_.get(), &args, &args.workspace_bytes));
    args.stream = stream.is_none() ? x_array.current_stream() : pointer(stream.cast<uintptr_t>());

    std::optional<Array> bias_array, scale_array, residual_array, gate_array;
    args.bias = read(bias, "bias", bias_array);
    args.x_scale = read(x_scale, "x_scale", scale_array);
    if (!epilogue.is_none()) {
      const auto parts = epilogue.cast<py::tuple>();
      args.epilogue = parts[0].cast<int64_t>();
      args.residual = read(parts[1], "residual", residual_array);
      args.gate = read(parts[2], "gate", gate_array);
    }
    if (out.is_none()) {
      const size_t code = out_dtype ? out_dtype : usual_result_type(args);
      out = allocate_output(allocate, dtypes[code], *args.x);
    }
    const Array out_array(out, "out", device_);
    args.y = out_array.tensor();
    check_result_type(args.y->dtype, out_dtype);
    py::object workspace;
    if (args.workspace_bytes) {
      workspace = allocate(py::make_tuple(args.workspace_bytes), py::make_tuple(1), dtypes[0]);
      args.workspace = Array(workspace, "workspace", device_, true).tensor()->data;
    }
    precast_status status;
    {
      const py::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
      status = precast_matmul(handle_.get(), &args);
    }
    check(status);
    return out;
  }

  void matmul_matrices(uintptr_t prepared, const Matrix& x, const Matrix* x_scale, const Matrix& y,
                       int64_t epilogue, const Matrix* residual, uintptr_t workspace,
                       size_t workspace_bytes, uintptr_t stream) const {
    const precast_tensor x_tensor = x.tensor(), y_tensor = y.tensor();
    const precast_tensor scale_tensor = x_scale ? x_scale->tensor() : precast_tensor{};
    const precast_tensor residual_tensor = residual ? residual->tensor() : precast_tensor{};
    precast_matmul_args args{};
    args.struct_size = sizeof args;
    args.prepared = pointer(prepared);
    args.x = &x_tensor;
    args.x_scale = x_scale ? &scale_tensor : nullptr;
    args.y = &y_tensor;
    args.epilogue = epilogue;
    args.residual = residual ? &residual_tensor : nullptr;
    args.workspace = pointer(workspace);
    args.workspace_bytes = workspace_bytes;
    args.stream = pointer(stream);
    check(precast_matmul(handle_.get(), &args));
  }

  Product product(std::array<int64_t, 3> sizes, int32_t dtype, int64_t epilogue, int operand_kind,
                  int64_t bias_offset) const {
    return {handle_.get(), sizes, dtype, epilogue, operand_kind, bias_offset};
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
  // Null for None. The result points into `array`.
  const precast_tensor* read(py::handle object, const char* name,
                             std::optional<Array>& array) const {
    return object.is_none() ? nullptr : array.emplace(object, name, device_).tensor();
  }

  static int32_t usual_result_type(const precast_matmul_args& args) {
    if (is_16_bit_float(args.x->dtype)) return args.x->dtype;
    for (const precast_tensor* term : {args.bias, args.residual, args.gate}) {
      if (term && is_wide_float(term->dtype)) return term->dtype;
    }
    return PRECAST_BFLOAT16;
  }

  void check_result_type(int32_t actual, int32_t asked) const {
    if (asked && asked != actual) {
      raise(PRECAST_INPUT_ERROR, std::string("out is ") + dtype_name(actual) +
                                     ", but out_dtype is " + dtype_name(asked) +
                                     ": leave out_dtype unset, or make them agree");
    }
    if (is_integer_result(actual) && !integer_sums_) {
      raise(PRECAST_INPUT_ERROR,
            std::string("the result cannot be ") + dtype_name(actual) +
                ", which needs an integer activation type and a per-channel integer weight whose "
                "scales are all 1: ask for a float result");
    }
  }

  py::object allocate_output(py::handle allocate, py::handle dtype, const precast_tensor& x) const {
    py::tuple shape(x.ndim), strides(x.ndim);
    int64_t stride = 1;
    for (int axis = x.ndim - 1; axis >= 0; --axis) {
      const int64_t size = axis + 1 < x.ndim ? x.shape[axis] : n_;
      shape[axis] = size;
      strides[axis] = stride;
      stride *= std::max<int64_t>(size, 1);
    }
    return allocate(shape, strides, dtype);
  }

  std::unique_ptr<precast_plan, void (*)(precast_plan*)> handle_{nullptr, precast_plan_destroy};
  int64_t n_;
  int device_;
  bool integer_sums_, x_holds_nibbles_;
};

// Plan.matmul is a plain method, because pybind11's dispatch would be a sixth of its time.
PyObject* call_matmul(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != 10) raise(PRECAST_INTERNAL_ERROR, "Plan.matmul takes 10 arguments");
    const auto at = [&](int index) { return py::handle(arguments[index]); };
    py::object y = py::handle(self).cast<const Plan&>().matmul(
        at(0).cast<uintptr_t>(), at(1), at(2), py::reinterpret_borrow<py::object>(at(3)), at(4),
        at(5).cast<int32_t>(), at(6), at(7), py::reinterpret_borrow<py::tuple>(at(8)), at(9));
    return y.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef matmul_method{"matmul",
                          reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_matmul)),
                          METH_FASTCALL, nullptr};

py::tuple open_driver() {
  int version, device_count;
  check(precast_private_driver(&version, &device_count));
  return py::make_tuple(version, device_count);
}

py::tuple describe_device(int ordinal) {
  precast_private_device device;
  check(precast_private_describe_device(ordinal, &device));
  return py::make_tuple(static_cast<const char*>(device.name), device.capability, device.processors,
                        device.l2_bytes);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("version") = PRECAST_VERSION;
  module.def("has_exchange_api", &has_exchange_api);
  module.def("open_driver", &open_driver);
  module.def("describe_device", &describe_device);
  module.def("raise_driver_failure", [](int result, const char* doing) {
    check(precast_private_driver_failure(result, doing));
  });
  define_routines(module);
  py::class_<Matrix>(module, "Matrix")
      .def(py::init<uintptr_t, int32_t, std::array<int64_t, 2>, std::array<int64_t, 2>>());
  py::class_<Pack>(module, "Pack")
      .def(py::init<const char*>())
      .def("description",
           [](const Pack& pack) { return precast_private_description(pack.handle.get()); })
      .def("checksum", [](const Pack& pack) { return precast_private_checksum(pack.handle.get()); })
      .def("verify", [](const Pack& pack) { check(precast_private_verify(pack.handle.get())); })
      .def("sequence", &Pack::sequence)
      .def("resolve", &Pack::resolve);
  py::class_<Plan> plan(module, "Plan");
  plan.def(py::init<const Pack&, const py::dict&, bool, const char*, int64_t>())
      .def("prepared_bytes", &Plan::prepared_bytes)
      .def("prepare", &Plan::prepare)
      .def("matmul_matrices", &Plan::matmul_matrices)
      .def("product", &Plan::product, py::keep_alive<0, 1>())
      .def("explain", &Plan::explain)
      .def("compare", &Plan::compare);
  plan.attr("matmul") = py::reinterpret_steal<py::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(plan.ptr()), &matmul_method));
}

}  // namespace precast::python
