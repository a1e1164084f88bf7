// The CUDA target, as the rest of the dispatcher sees it. Each of these opens the driver.
#pragma once

#include "core/device.h"

namespace precast::cuda {

int driver_version();  // of CUDA: 1000 * major + 10 * minor
int device_count();

// The GPU of this thread's context, or 0 if it has none.
int current_ordinal();

// These create no context, and so take none of the GPU's memory.
DeviceFacts device_facts(int ordinal);
std::array<char, 16> device_uuid(int ordinal);

// After a reset of the GPU this is another object.
const Gpu& device(int ordinal);

}  // namespace precast::cuda
