// The binding of the matmul's plans.
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>

#include "array.h"
#include "calls.h"
#include "core/dtype.h"
#include "core/tensor.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace precast::python {
namespace {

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

py::tuple resolve(const Pack& pack, const py::dict& fields) {
  const precast_weight_desc desc = weight_desc(fields);
  precast_private_resolution found;
  check(precast_private_resolve(pack.handle.get(), &desc, &found));
  return py::make_tuple(found.architecture, found.group_size, found.block_rows);
}

// An array on the weight's GPU, of a type that some matmul takes.
struct Operand : Array {
  // With `holds_nibbles`, an array of signed or unsigned bytes is taken as PRECAST_INT4.
  Operand(py::handle object, const char* name, int device, bool holds_nibbles = false)
      : Array(object, name, "pass the same kind of array as x, on the weight's device") {
    if (gpu() != device) refuse_place(name, device);
    if (holds_nibbles && (tensor.dtype == PRECAST_UINT8 || tensor.dtype == PRECAST_INT8)) {
      tensor.dtype = PRECAST_INT4;
    }
    if (tensor.dtype == 0 || tensor.dtype > PRECAST_INT4) refuse_dtype(name);
  }

  [[noreturn]] void refuse_place(const std::string& name, int device) const {
    raise(PRECAST_INPUT_ERROR,
          name + " is " + place() + ", but the weight is on cuda:" + std::to_string(device) +
              ": move " + name + " there, or prepare the weight on its device");
  }

  [[noreturn]] void refuse_dtype(const std::string& name) const {
    const char* wanted = "the result's type, such as bfloat16";
    if (name == "x") wanted = "the activation type that the weight was prepared for";
    if (name == "x_scale") wanted = "float32";
    raise(PRECAST_INPUT_ERROR, name + " is " + dtype_text() + ": convert it to " + wanted);
  }
};

using Winners = std::vector<std::tuple<int64_t, std::string, int64_t>>;  // M, schedule and split

class Plan {
 public:
  // The C ABI cannot see whether a weight's scales are all 1, so `integer_sums` vouches for that.
  Plan(const Pack& pack, const py::dict& fields, bool integer_sums, const char* schedule,
       int64_t split, const Winners& winners, const std::vector<std::string>& failed)
      : integer_sums_(integer_sums) {
    const precast_weight_desc desc = weight_desc(fields);
    n_ = desc.n;
    device_ = desc.device;
    x_holds_nibbles_ = desc.activation == PRECAST_INT4;
    std::vector<precast_private_option> tuned;
    for (const auto& [m, name, blocks] : winners) tuned.push_back({m, name.c_str(), blocks});
    std::vector<const char*> names;
    for (const std::string& name : failed) names.push_back(name.c_str());
    const precast_private_tuning tuning{tuned.data(), tuned.size(), names.data(), names.size()};
    const precast_pack* const source = pack.handle.get();
    precast_plan* created;
    check(schedule ? precast_private_plan_pinned(source, &desc, schedule, split, &created)
                   : precast_private_plan_tuned(source, &desc, &tuning, &created));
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
    const Operand x_array(x, "x", device_, x_holds_nibbles_);
    precast_matmul_args args{};
    args.struct_size = sizeof args;
    args.prepared = pointer(prepared);
    args.x = &x_array.tensor;
    check(precast_workspace_bytes(handle_.get(), &args, &args.workspace_bytes));
    args.stream = stream.is_none() ? x_array.current_stream() : pointer(stream.cast<uintptr_t>());

    std::optional<Operand> bias_array, scale_array, residual_array, gate_array;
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
    const Operand out_array(out, "out", device_);
    args.y = &out_array.tensor;
    check_result_type(args.y->dtype, out_dtype);
    py::object workspace;
    if (args.workspace_bytes) {
      workspace = allocate(py::make_tuple(args.workspace_bytes), py::make_tuple(1), dtypes[0]);
      args.workspace = Operand(workspace, "workspace", device_, true).tensor.data;
    }
    check_unlocked([&] { return precast_matmul(handle_.get(), &args); });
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

  py::dict explain(int64_t m) const {
    precast_private_choice choice;
    check(precast_private_explain(handle_.get(), m, &choice));
    return py::dict("kernel"_a = choice.kernel, "schedule"_a = choice.schedule,
                    "split"_a = choice.split, "architecture"_a = choice.architecture,
                    "origin"_a = choice.origin, "tuned_gpu"_a = choice.tuned_gpu,
                    "tuned_m"_a = choice.tuned_m);
  }

  py::list estimates(int64_t m) const {
    py::list all;
    for (size_t number = 0; number < precast_private_option_count(handle_.get()); ++number) {
      precast_private_option option;
      double nanoseconds;
      check(precast_private_estimate(handle_.get(), number, m, &option, &nanoseconds));
      all.append(py::make_tuple(option.schedule, option.split, nanoseconds));
    }
    return all;
  }

  void compare(int64_t y, int64_t m, int64_t bounds, int64_t m_period, int64_t n_period,
               int64_t report, uintptr_t stream) const {
    const precast_private_comparison comparison{y, m, bounds, m_period, n_period, report};
    check(precast_private_compare(handle_.get(), &comparison, pointer(stream)));
  }

 private:
  // Null for None. The result points into `array`.
  const precast_tensor* read(py::handle object, const char* name,
                             std::optional<Operand>& array) const {
    return object.is_none() ? nullptr : &array.emplace(object, name, device_).tensor;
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
    int64_t shape[kMaxAxes];  // The query for the workspace has refused an x with more axes.
    std::copy_n(x.shape, x.ndim, shape);
    shape[x.ndim - 1] = n_;
    return allocate_array(allocate, dtype, shape, x.ndim);
  }

  Owned<precast_plan> handle_{nullptr, precast_plan_destroy};
  int64_t n_;
  int device_;
  bool integer_sums_, x_holds_nibbles_;
};

py::object call_matmul(Plan& plan, PyObject* const* arguments) {
  const auto at = [&](int index) { return py::handle(arguments[index]); };
  return plan.matmul(at(0).cast<uintptr_t>(), at(1), at(2),
                     py::reinterpret_borrow<py::object>(at(3)), at(4), at(5).cast<int32_t>(), at(6),
                     at(7), py::reinterpret_borrow<py::tuple>(at(8)), at(9));
}

}  // namespace

void define_matmul(py::module_& module) {
  module.def("resolve", &resolve);
  py::class_<Matrix>(module, "Matrix")
      .def(py::init<uintptr_t, int32_t, std::array<int64_t, 2>, std::array<int64_t, 2>>());
  py::class_<Plan> plan(module, "Plan");
  plan.def(py::init<const Pack&, const py::dict&, bool, const char*, int64_t, const Winners&,
                    const std::vector<std::string>&>())
      .def("prepared_bytes", &Plan::prepared_bytes)
      .def("prepare", &Plan::prepare)
      .def("matmul_matrices", &Plan::matmul_matrices)
      .def("explain", &Plan::explain)
      .def("estimates", &Plan::estimates)
      .def("compare", &Plan::compare);
  define_fast_method<Plan, 10, call_matmul>(plan, "matmul");
}

}  // namespace precast::python
