// The CPU target, as the rest of the dispatcher sees it.
//
// A launch returns when its kernel has finished. Its `stream` says whose threads run it: null for
// Precast's own, or else the address of an OpenMP runtime's GOMP_parallel.
#pragma once

#include "core/device.h"

namespace precast::cpu {

const Device& device();

// The most threads that a launch uses.
int thread_count();

}  // namespace precast::cpu
