// Captures launches in a CUDA graph, to time them.
#pragma once

#include "core/device.h"

namespace precast::cuda {

std::unique_ptr<Graph> capture_graph(void* stream, const std::function<void()>& launch);

}  // namespace precast::cuda
