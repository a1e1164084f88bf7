#include "array.h"

#include <algorithm>
#include <unordered_map>

#include "calls.h"

namespace py = pybind11;

namespace precast::python {
namespace {

const DLPackExchangeAPI* look_up_api(py::handle type) {
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api && api->dltensor_from_py_object_no_sync ? api : nullptr;
}

const DLPackExchangeAPI* exchange_api(py::handle type) {
  static std::unordered_map<PyObject*, const DLPackExchangeAPI*> known;  // guarded by the GIL
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const DLPackExchangeAPI* api = look_up_api(type);
  return known[type.inc_ref().ptr()] = api;  // the reference keeps the address from being reused
}

DLTensor read_capsule(py::handle capsule, const std::string& name, const char* advice) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    raise(PRECAST_INPUT_ERROR, name + " is a " + Py_TYPE(capsule.ptr())->tp_name + ": " + advice);
  }
  return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
}

bool is_capsule_with_dtype(py::handle object) {
  return PyTuple_Check(object.ptr()) && PyTuple_GET_SIZE(object.ptr()) == 2 &&
         PyCapsule_CheckExact(PyTuple_GET_ITEM(object.ptr(), 0));
}

int32_t dtype_of(DLDataType dtype) {
  struct Row {
    int code, bits;
    int32_t ours;
  };
  static constexpr Row kRows[] = {
      {kDLBfloat, 16, PRECAST_BFLOAT16},
      {kDLFloat, 16, PRECAST_FLOAT16},
      {kDLFloat, 32, PRECAST_FLOAT32},
      {kDLFloat, 64, PRECAST_FLOAT64},
      {kDLFloat8_e4m3fn, 8, PRECAST_FLOAT8_E4M3},
      {kDLFloat8_e5m2, 8, PRECAST_FLOAT8_E5M2},
      {kDLInt, 8, PRECAST_INT8},
      {kDLInt, 16, PRECAST_INT16},
      {kDLInt, 32, PRECAST_INT32},
      {kDLInt, 64, PRECAST_INT64},
      {kDLUInt, 8, PRECAST_UINT8},
      {kDLUInt, 16, PRECAST_UINT16},
      {kDLUInt, 32, PRECAST_UINT32},
      {kDLUInt, 64, PRECAST_UINT64},
      {kDLBool, 8, PRECAST_BOOL},
  };
  for (const Row& row : kRows) {
    if (dtype.code == row.code && dtype.bits == row.bits && dtype.lanes == 1) return row.ours;
  }
  return 0;
}

}  // namespace

bool has_exchange_api(py::handle type) { return exchange_api(type) != nullptr; }

Array::Array(py::handle object, const char* name, const char* advice)
    : api_(exchange_api(py::type::handle_of(object))) {
  int32_t stated_dtype = 0;
  if (!api_ && is_capsule_with_dtype(object)) {
    view_ = read_capsule(PyTuple_GET_ITEM(object.ptr(), 0), name, advice);
    stated_dtype = py::handle(PyTuple_GET_ITEM(object.ptr(), 1)).cast<int32_t>();
  } else if (!api_) {
    view_ = read_capsule(object, name, advice);
  } else if (api_->dltensor_from_py_object_no_sync(object.ptr(), &view_) != 0) {
    const py::error_already_set cause;
    const std::string reason = py::str(cause.value());
    raise(PRECAST_INPUT_ERROR, name + (" cannot be read (" + reason.substr(0, reason.find('\n'))) +
                                   "): pass a dense array that holds data");
  }
  tensor = {static_cast<char*>(view_.data) + view_.byte_offset, view_.shape, view_.strides,
            view_.ndim, stated_dtype ? stated_dtype : dtype_of(view_.dtype)};
}

int Array::gpu() const {
  const DLDeviceType kind = view_.device.device_type;
  return kind == kDLCUDA || kind == kDLCUDAManaged ? view_.device.device_id : kNoGpu;
}

std::string Array::place() const {
  return gpu() == kNoGpu ? "not on a GPU" : "on cuda:" + std::to_string(gpu());
}

std::string Array::dtype_text() const {
  const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const DLDataType dtype = view_.dtype;
  return (dtype.code <= kDLBool ? kinds[dtype.code] : "another kind of float") +
         std::to_string(dtype.bits);
}

void* Array::current_stream() const {
  void* stream = nullptr;
  if (!api_) raise(PRECAST_INTERNAL_ERROR, "a capsule needs an explicit stream");
  if (api_->current_work_stream(kDLCUDA, view_.device.device_id, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

py::object allocate_array(py::handle allocate, py::handle dtype, const int64_t* shape, int ndim) {
  py::tuple sizes(ndim), strides(ndim);
  int64_t stride = 1;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    sizes[axis] = shape[axis];
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return allocate(sizes, strides, dtype);
}

}  // namespace precast::python
