#include "host_array.h"

#include <pybind11/numpy.h>

#include <unordered_map>

#include "core/dtype.h"

namespace py = pybind11;

namespace precast::python {
namespace {

// NumPy takes a microsecond to spell a type's name. A type's number lasts as long as the process.
int32_t code_of(const py::dtype& dtype) {
  static std::unordered_map<int, int32_t> known;  // guarded by the GIL
  if (dtype.byteorder() == '>') return 0;
  if (const auto found = known.find(dtype.num()); found != known.end()) return found->second;
  const int32_t code = dtype_of_arrays(dtype.attr("name").cast<std::string>());
  return known[dtype.num()] = code == PRECAST_INT4 ? 0 : code;
}

}  // namespace

precast_tensor read_host_array(py::handle object, const std::string& name, HostAxes& axes) {
  if (!py::isinstance<py::array>(object)) {
    raise(PRECAST_INPUT_ERROR,
          name + " is a " + Py_TYPE(object.ptr())->tp_name + ": pass an array on the CPU");
  }
  const auto array = py::reinterpret_borrow<py::array>(object);
  const int32_t dtype = code_of(array.dtype());
  if (!dtype) {
    raise(PRECAST_INPUT_ERROR, name + " is " + std::string(py::str(array.dtype())) +
                                   ", which no operator takes: convert it");
  }
  const auto rank = static_cast<int32_t>(array.ndim());
  if (rank > PRECAST_MOST_AXES) {
    raise(PRECAST_INPUT_ERROR, name + " has more axes than any operator takes: reshape it");
  }
  const int64_t element_bytes = dtype_bits(dtype) / 8;
  for (int axis = 0; axis < rank; ++axis) {
    axes.shape[axis] = array.shape()[axis];
    axes.strides[axis] = array.strides()[axis] / element_bytes;
    if (axes.shape[axis] > 1 && array.strides()[axis] % element_bytes) {
      raise(PRECAST_INPUT_ERROR, name + " has strides that are not whole elements: pass a copy");
    }
  }
  return {const_cast<void*>(array.data()), axes.shape, axes.strides, rank, dtype};
}

}  // namespace precast::python
