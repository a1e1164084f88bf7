// Reads a Python array through DLPack, without linking to the library that made it.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include "precast.h"

namespace precast::python {

inline constexpr int kNoGpu = -1;

class Array {
 public:
  // `object` has DLPack's C exchange API, or is a capsule from `__dlpack__`. It must outlive this.
  // A capsule of bytes may come in a tuple with the precast_dtype that they really have.
  // `advice` says what to pass instead of anything else.
  Array(pybind11::handle object, const char* name, const char* advice);

  // Its dtype is 0 if it has a type that the ABI lacks.
  precast_tensor tensor;

  int gpu() const;            // its ordinal, or kNoGpu
  std::string place() const;  // such as "on cuda:0"
  std::string dtype_text() const;

  // The stream on which the array's library is working now. Needs the exchange API.
  void* current_stream() const;

 private:
  const DLPackExchangeAPI* api_;
  DLTensor view_;
};

// Whether arrays of this type can be read without a capsule.
bool has_exchange_api(pybind11::handle type);

// `allocate(shape, strides, dtype)` for a contiguous array.
pybind11::object allocate_array(pybind11::handle allocate, pybind11::handle dtype,
                                const int64_t* shape, int ndim);

}  // namespace precast::python
