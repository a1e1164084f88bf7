// Reads a NumPy array in place. DLPack would be slower, and lacks the types of ml_dtypes.
#pragma once

#include "calls.h"

namespace precast::python {

struct HostAxes {
  int64_t shape[PRECAST_MOST_AXES], strides[PRECAST_MOST_AXES];
};

// The result points into `axes`. Strides must be whole elements.
precast_tensor read_host_array(pybind11::handle object, const std::string& name, HostAxes& axes);

}  // namespace precast::python
