#include "array.h"

#include <unordered_map>

#include "errors.h"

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

DLTensor read_capsule(py::handle capsule, const std::string& name) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    raise(PRECAST_INPUT_ERROR, name + " is a " + Py_TYPE(capsule.ptr())->tp_name +
                                   ": pass the same kind of array as x, on the weight's device");
  }
  return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
}

int32_t dtype_of(DLDataType dtype, const char* name) {
  if (dtype.code == kDLFloat && dtype.bits == 16) return PRECAST_FLOAT16;
  if (dtype.code == kDLBfloat && dtype.bits == 16) return PRECAST_BFLOAT16;
  const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string kind = dtype.code <= kDLBool ? kinds[dtype.code] : "float";
  raise(PRECAST_INPUT_ERROR,
        name + (" is " + kind) + std::to_string(dtype.bits) +
            ": convert it to the activation type (float16 or bfloat16) that the weight was "
            "prepared for");
}

void check_device(DLDevice actual, const char* name, int expected) {
  const bool on_gpu = actual.device_type == kDLCUDA || actual.device_type == kDLCUDAManaged;
  if (on_gpu && actual.device_id == expected) return;
  const std::string place = on_gpu ? "on cuda:" + std::to_string(actual.device_id) : "not on a GPU";
  raise(PRECAST_INPUT_ERROR, name + (" is " + place) +
                                 ", but the weight is on cuda:" + std::to_string(expected) +
                                 ": move " + name + " there, or prepare the weight on its device");
}

}  // namespace

bool has_exchange_api(py::handle type) { return exchange_api(type) != nullptr; }

Array::Array(py::handle object, const char* name, int device)
    : api_(exchange_api(py::type::handle_of(object))) {
  if (!api_) {
    view_ = read_capsule(object, name);
  } else if (api_->dltensor_from_py_object_no_sync(object.ptr(), &view_) != 0) {
    const py::error_already_set cause;
    const std::string reason = py::str(cause.value());
    raise(PRECAST_INPUT_ERROR, name + (" cannot be read (" + reason.substr(0, reason.find('\n'))) +
                                   "): pass a dense array that holds data");
  }
  check_device(view_.device, name, device);
  tensor_ = {static_cast<char*>(view_.data) + view_.byte_offset, view_.shape, view_.strides,
             view_.ndim, dtype_of(view_.dtype, name)};
}

void* Array::current_stream() const {
  void* stream = nullptr;
  if (!api_) raise(PRECAST_INTERNAL_ERROR, "a capsule needs an explicit stream");
  if (api_->current_work_stream(kDLCUDA, view_.device.device_id, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

}  // namespace precast::python
