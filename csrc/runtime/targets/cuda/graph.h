// CUDA graphs of captured launches, and events.
#pragma once

#include "core/device.h"

namespace precast::cuda {

std::unique_ptr<Event> create_event();
std::unique_ptr<Graph> capture_graph(void* stream, const std::function<void()>& launch);

}  // namespace precast::cuda
