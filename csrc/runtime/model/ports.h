// Checks the arrays that a caller passes to a model.
#pragma once

#include "core/address.h"
#include "model/index.h"

namespace precast::model {

// The dimensions that the inputs' shapes give. It checks their types, shapes and bounds.
Sizes sizes_of(const Index& index, const precast_tensor* inputs, size_t count);

// The address of each input and output. It checks the outputs' types and shapes, that all are
// contiguous and aligned, and that nothing which is written overlaps anything else.
std::vector<int64_t> addresses_of(const Index& index, const precast_model_args& args,
                                  const Sizes& sizes, const Span& workspace);

}  // namespace precast::model
