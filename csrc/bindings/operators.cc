// The binding of a pack's operators.
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <unordered_map>

#include "array.h"
#include "calls.h"
#include "core/dtype.h"
#include "host_array.h"

namespace py = pybind11;

namespace precast::python {
namespace {

constexpr size_t kMostBindings = 512;  // of one caller, since fixed sizes may take ever more values
constexpr int32_t kTrusted = -1;       // as the `ndim` of a bare address
constexpr const char* kArrayAdvice = "pass the same kind of array as the other operands";

struct OperandFacts {
  std::string name;
  bool is_output;
  uint32_t varying_axes;  // a bit for each axis whose size may change between a binding's calls
  int lifted_rank;        // An array with so many axes gets a first axis of 1 too. Otherwise -1.
};

struct ScalarFacts {
  std::string name;
  bool is_float;
};

// What a call passes, in a signature's order.
struct Parameters {
  Parameters(const std::vector<std::tuple<std::string, bool, uint32_t, int>>& operand_rows,
             const std::vector<std::pair<std::string, bool>>& scalar_rows) {
    for (const auto& [name, is_output, axes, lifted_rank] : operand_rows) {
      if (lifted_rank >= PRECAST_MOST_AXES) raise(PRECAST_INTERNAL_ERROR, "too many axes to lift");
      operands.push_back({name, is_output, axes, lifted_rank});
    }
    for (const auto& [name, is_float] : scalar_rows) scalars.push_back({name, is_float});
    if (operands.size() > PRECAST_MOST_OPERANDS || scalars.size() > PRECAST_MOST_SCALARS) {
      raise(PRECAST_INTERNAL_ERROR, "an operator has too many parameters");
    }
  }

  std::vector<OperandFacts> operands;
  std::vector<ScalarFacts> scalars;
};

// A number in an array would have to be fetched from the GPU, so only a host's number will do.
precast_scalar read_scalar(py::handle number, const ScalarFacts& facts) {
  const auto is = [&](const char* kind) {
    return py::isinstance(number, py::module_::import("numbers").attr(kind));
  };
  const bool is_plain =
      PyLong_Check(number.ptr()) || (facts.is_float && PyFloat_Check(number.ptr()));
  if (!is_plain && !is(facts.is_float ? "Real" : "Integral")) {
    const std::string given =
        number.is_none() ? "missing" : std::string("a ") + Py_TYPE(number.ptr())->tp_name;
    raise(PRECAST_INPUT_ERROR,
          facts.name + " is " + given + ": pass " + (facts.is_float ? "a float" : "an int"));
  }
  precast_scalar scalar;
  if (facts.is_float) {
    scalar.real = PyFloat_AsDouble(number.ptr());
  } else {
    scalar.integer = PyLong_AsLongLong(number.ptr());
  }
  if (PyErr_Occurred()) {
    PyErr_Clear();
    raise(PRECAST_INPUT_ERROR, facts.name + " does not fit 64 bits: pass a smaller number");
  }
  return scalar;
}

// The arguments of one call, as the C ABI takes them.
class Arguments {
 public:
  // `values` is a list of the operands and then the scalars. An operand that is absent is None, and
  // with `takes_addresses` one may be an int. All arrays must be on `gpu`, if that is known. For
  // PRECAST_CPU they are NumPy's.
  Arguments(const Parameters& parameters, py::handle values, int gpu, bool takes_addresses)
      : gpu(gpu), parameters_(parameters) {
    const size_t operand_count = parameters.operands.size();
    const size_t scalar_count = parameters.scalars.size();
    if (!PyList_Check(values.ptr()) ||
        static_cast<size_t>(PyList_GET_SIZE(values.ptr())) != operand_count + scalar_count) {
      raise(PRECAST_INTERNAL_ERROR, "a call needs a list with a value for each parameter");
    }
    for (size_t index = 0; index < operand_count; ++index) {
      const py::handle value = PyList_GET_ITEM(values.ptr(), index);
      if (value.is_none()) {
        operands[index] = nullptr;
      } else if (takes_addresses && PyLong_Check(value.ptr())) {
        tensors_[index] = {pointer(value.cast<uintptr_t>()), nullptr, nullptr, kTrusted, 0};
        operands[index] = &tensors_[index];
      } else if (gpu == PRECAST_CPU) {
        tensors_[index] = read_host_array(value, parameters.operands[index].name, axes_[index]);
        operands[index] = &tensors_[index];
      } else {
        read_array(index, value);
      }
    }
    for (size_t index = 0; index < scalar_count; ++index) {
      scalars_[index] = read_scalar(PyList_GET_ITEM(values.ptr(), operand_count + index),
                                    parameters.scalars[index]);
    }
    args = {sizeof args, operands, operand_count, scalars_, scalar_count, nullptr, 0, nullptr};
  }
  Arguments(const Arguments&) = delete;

  void read_array(size_t index, py::handle object) {
    const std::string& name = parameters_.operands[index].name;
    const Array array(object, name.c_str(), kArrayAdvice);
    if (array.gpu() == kNoGpu) {
      raise(PRECAST_INPUT_ERROR, name + " is not on a GPU: move it to one");
    }
    if (gpu != kNoGpu && array.gpu() != gpu) {
      raise(PRECAST_INPUT_ERROR, name + " is " + array.place() + ", but the call is on cuda:" +
                                     std::to_string(gpu) + ": move all operands to one GPU");
    }
    if (!array.tensor.dtype) {
      raise(PRECAST_INPUT_ERROR,
            name + " is " + array.dtype_text() + ", which no operator takes: convert it");
    }
    if (!first) first = array;
    gpu = array.gpu();
    tensors_[index] = array.tensor;
    if (array.tensor.ndim == parameters_.operands[index].lifted_rank) lift(index);
    operands[index] = &tensors_[index];
  }

  precast_operator_args args;
  const precast_tensor* operands[PRECAST_MOST_OPERANDS];
  std::optional<Array> first;
  int gpu;

 private:
  // A view with that axis would take the array's library longer than a launch.
  void lift(size_t index) {
    precast_tensor& tensor = tensors_[index];
    auto& [shape, strides] = lifted_[index];
    shape[0] = strides[0] = 1;
    std::copy_n(tensor.shape, tensor.ndim, shape + 1);
    if (tensor.strides) std::copy_n(tensor.strides, tensor.ndim, strides + 1);
    tensor.shape = shape;
    tensor.strides = tensor.strides ? strides : nullptr;
    ++tensor.ndim;
  }

  const Parameters& parameters_;
  int64_t lifted_[PRECAST_MOST_OPERANDS][2][PRECAST_MOST_AXES];  // shapes and strides
  precast_tensor tensors_[PRECAST_MOST_OPERANDS];
  HostAxes axes_[PRECAST_MOST_OPERANDS];
  precast_scalar scalars_[PRECAST_MOST_SCALARS];
};

py::tuple as_tuple(const precast_private_decision& decision) {
  const py::object record =
      decision.record < 0 ? py::object(py::none()) : py::int_(decision.record);
  return py::make_tuple(decision.variant, decision.origin, record, decision.workspace_bytes);
}

using Winners = std::vector<std::pair<std::vector<int64_t>, size_t>>;  // every size, and a variant

class Binding {
 public:
  Binding(const Pack& pack, size_t row, const Parameters& parameters, int gpu,
          const std::map<std::string, int64_t>& sizes, std::optional<int64_t> pinned,
          bool offers_prepared, bool is_flat, const Winners& winners,
          const std::vector<size_t>& failed)
      : parameters_(parameters), gpu_(gpu), is_flat_(is_flat) {
    std::vector<precast_size> rows;
    for (const auto& [name, value] : sizes) rows.push_back({name.c_str(), value});
    const precast_operator_desc desc{sizeof desc, nullptr,     nullptr, 0,
                                     rows.data(), rows.size(), gpu};
    std::vector<precast_private_winner> tuned;
    for (const auto& [values, variant] : winners) tuned.push_back({values.data(), variant});
    precast_private_binding how{row, pinned.value_or(-1), offers_prepared, is_flat};
    how.winners = tuned.data();
    how.winner_count = tuned.size();
    how.failed = failed.data();
    how.failed_count = failed.size();
    precast_operator* bound;
    check_unlocked([&] { return precast_private_bind(pack.handle.get(), &desc, &how, &bound); });
    handle.reset(bound);
  }

  // `values` may be None if every size is bound. The result is None for a call that is empty.
  py::object decide(py::handle values) const {
    std::optional<Arguments> arguments;
    if (!values.is_none()) arguments.emplace(parameters_, values, gpu_, is_flat_);
    precast_private_decision decision;
    check(precast_private_decide(handle.get(), arguments ? &arguments->args : nullptr, &decision));
    return decision.is_empty ? py::object(py::none()) : as_tuple(decision);
  }

  void run(py::handle values, uintptr_t workspace, size_t workspace_bytes, uintptr_t stream) const {
    Arguments arguments(parameters_, values, gpu_, is_flat_);
    precast_operator_args& args = arguments.args;
    args.workspace = pointer(workspace);
    args.workspace_bytes = workspace_bytes;
    args.stream = pointer(stream);
    check_unlocked([&] { return precast_operator_run(handle.get(), &args); });
  }

  // Waits for the work. `team` is the CPU's kind of stream.
  void run_on_cpu(py::handle values, uintptr_t team) const {
    Arguments arguments(parameters_, values, PRECAST_CPU, false);
    arguments.args.stream = pointer(team);
    check_unlocked([&] { return precast_private_run_on_cpu(handle.get(), &arguments.args); });
  }

  Owned<precast_operator> handle{nullptr, precast_operator_destroy};

 private:
  const Parameters parameters_;
  int gpu_;
  bool is_flat_;
};

py::object call_run(Binding& binding, PyObject* const* arguments) {
  const auto at = [&](int index) { return py::handle(arguments[index]); };
  binding.run(at(0), at(1).cast<uintptr_t>(), at(2).cast<size_t>(), at(3).cast<uintptr_t>());
  return py::none();
}

py::object call_run_on_cpu(Binding& binding, PyObject* const* arguments) {
  binding.run_on_cpu(arguments[0], py::handle(arguments[1]).cast<uintptr_t>());
  return py::none();
}

// Calls an operator on any arrays. It keeps a binding for each GPU and each set of types and fixed
// sizes. `bind(gpu, layouts)` makes one, from None or the dtype and shape of each operand.
class Caller {
 public:
  explicit Caller(const Parameters& parameters) : parameters_(parameters) {}

  py::object binding_for(py::handle values, py::handle bind) {
    return find(Arguments(parameters_, values, kNoGpu, false), bind).object;
  }

  // Gives the one output, or a tuple of several, or None. `allocate` and `dtypes` are as for the
  // matmul. The outputs that are None are allocated in their order, and then the workspace.
  py::object call(py::handle values, py::handle bind, py::handle allocate, const py::tuple& dtypes,
                  py::handle stream) {
    Arguments arguments(parameters_, values, kNoGpu, false);
    precast_operator_args& args = arguments.args;
    const Known known = find(arguments, bind);  // a copy, since another thread may evict it
    precast_private_decision decision;
    check(precast_private_decide(known.handle, &args, &decision));
    args.stream =
        stream.is_none() ? arguments.first->current_stream() : pointer(stream.cast<uintptr_t>());

    py::object outputs[PRECAST_MOST_OPERANDS];
    size_t count = 0;
    for (size_t index = 0; index < args.operand_count; ++index) {
      if (!parameters_.operands[index].is_output) continue;
      py::object& output = outputs[count++];
      if (arguments.operands[index]) {
        output = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(values.ptr(), index));
        continue;
      }
      const auto& [dtype, ndim, shape] = decision.outputs[index];
      output = allocate_array(allocate, dtypes[dtype], shape, ndim);
      arguments.read_array(index, output);
    }
    py::object workspace;
    if (const auto bytes = static_cast<int64_t>(decision.workspace_bytes)) {
      workspace = allocate_array(allocate, dtypes[0], &bytes, 1);
      args.workspace = Array(workspace, "workspace", kArrayAdvice).tensor.data;
      args.workspace_bytes = bytes;
    }
    check_unlocked([&] { return precast_operator_run(known.handle, &args); });
    if (count <= 1) return count ? outputs[0] : py::none();
    py::tuple all(count);
    for (size_t index = 0; index < count; ++index) all[index] = outputs[index];
    return all;
  }

 private:
  struct Known {
    py::object object;
    const precast_operator* handle;
  };

  const Known& find(const Arguments& arguments, py::handle bind) {
    if (!arguments.first) {
      raise(PRECAST_INPUT_ERROR, "the call has no array, and so no GPU: pass its operands");
    }
    write_key(arguments);
    if (const auto found = known_.find(key_); found != known_.end()) return found->second;
    const std::string key = key_;  // Other threads may run while this one binds.
    const py::object object = bind(arguments.gpu, layouts(arguments));
    if (known_.size() >= kMostBindings) known_.clear();
    return known_[key] = {object, object.cast<const Binding&>().handle.get()};
  }

  // An output's layout says nothing that the inputs' do not.
  const precast_tensor* input(const Arguments& arguments, size_t index) const {
    return parameters_.operands[index].is_output ? nullptr : arguments.operands[index];
  }

  void write_key(const Arguments& arguments) {
    const auto add = [&](auto number) {
      key_.append(reinterpret_cast<const char*>(&number), sizeof number);
    };
    key_.clear();
    add(arguments.gpu);
    for (size_t index = 0; index < parameters_.operands.size(); ++index) {
      const precast_tensor* tensor = input(arguments, index);
      add(static_cast<int8_t>(tensor ? tensor->dtype : 0));
      if (!tensor) continue;
      add(tensor->ndim);
      const uint32_t varying_axes = parameters_.operands[index].varying_axes;
      for (int axis = 0; axis < std::min<int>(tensor->ndim, PRECAST_MOST_AXES); ++axis) {
        if (!(varying_axes >> axis & 1)) add(tensor->shape[axis]);
      }
    }
  }

  py::list layouts(const Arguments& arguments) const {
    py::list all;
    for (size_t index = 0; index < parameters_.operands.size(); ++index) {
      if (const precast_tensor* tensor = input(arguments, index)) {
        const std::vector<int64_t> shape(tensor->shape, tensor->shape + tensor->ndim);
        all.append(
            py::make_tuple(dtype_facts(tensor->dtype).array_name, py::tuple(py::cast(shape))));
      } else {
        all.append(py::none());
      }
    }
    return all;
  }

  const Parameters parameters_;
  // The GIL guards both.
  std::string key_;
  std::unordered_map<std::string, Known> known_;
};

py::object call_caller(Caller& caller, PyObject* const* arguments) {
  return caller.call(arguments[0], arguments[1], arguments[2],
                     py::reinterpret_borrow<py::tuple>(arguments[3]), arguments[4]);
}

}  // namespace

void define_operators(py::module_& module) {
  py::class_<Parameters>(module, "Parameters")
      .def(py::init<const std::vector<std::tuple<std::string, bool, uint32_t, int>>&,
                    const std::vector<std::pair<std::string, bool>>&>());
  py::class_<Binding> binding(module, "Binding");
  binding
      .def(py::init<const Pack&, size_t, const Parameters&, int,
                    const std::map<std::string, int64_t>&, std::optional<int64_t>, bool, bool,
                    const Winners&, const std::vector<size_t>&>())
      .def("decide", &Binding::decide);
  define_fast_method<Binding, 4, call_run>(binding, "run");
  define_fast_method<Binding, 2, call_run_on_cpu>(binding, "run_on_cpu");
  py::class_<Caller> caller(module, "Caller");
  caller.def(py::init<const Parameters&>()).def("binding_for", &Caller::binding_for);
  define_fast_method<Caller, 5, call_caller>(caller, "call");
}

}  // namespace precast::python
