// What the parts of the binding share. Addresses and streams cross as integers.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "private_api.h"

namespace precast::python {

[[noreturn]] inline void raise(precast_status status, const std::string& message) {
  const char* const names[] = {"PrecastError", "InputError", "UnsupportedError",
                               "DriverError",  "PackError",  "PrecastError"};
  const pybind11::object type =
      pybind11::module_::import("precast._spec.errors").attr(names[status]);
  const auto text = pybind11::reinterpret_steal<pybind11::object>(
      PyUnicode_DecodeUTF8(message.data(), static_cast<Py_ssize_t>(message.size()), "replace"));
  PyErr_SetObject(type.ptr(), text.ptr());
  throw pybind11::error_already_set();
}

inline void check(precast_status status) {
  if (status != PRECAST_OK) raise(status, precast_last_error());
}

// For a function that may block, as a launch does while the stream's queue is full.
template <typename Function>
void check_unlocked(Function function) {
  precast_status status;
  {
    const pybind11::gil_scoped_release unlocked;
    status = function();
  }
  check(status);
}

template <typename Element = void>
Element* pointer(uintptr_t address) {
  return reinterpret_cast<Element*>(address);
}

template <typename Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

struct Pack {
  Owned<precast_pack> handle{nullptr, precast_pack_close};
};

// Makes `call` a plain method of the class, because pybind11's dispatch would be a sixth of its
// time. It takes the instance and exactly `count` arguments.
template <typename Self, size_t count, pybind11::object (*call)(Self&, PyObject* const*)>
void define_fast_method(pybind11::class_<Self>& type, const char* name) {
  const auto guarded = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t given) {
    try {
      if (given != count) raise(PRECAST_INTERNAL_ERROR, "a native method got too few or too many");
      return call(pybind11::handle(self).cast<Self&>(), arguments).release().ptr();
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return static_cast<PyObject*>(nullptr);
  };
  static PyMethodDef method{name,
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded)),
                            METH_FASTCALL, nullptr};
  type.attr(name) = pybind11::reinterpret_steal<pybind11::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method));
}

void define_matmul(pybind11::module_& module);
void define_models(pybind11::module_& module);
void define_operators(pybind11::module_& module);

}  // namespace precast::python
