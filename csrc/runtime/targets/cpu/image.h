// Loads an image that the builder's targets/cpu/linker.py wrote. It opens and writes no file.
#pragma once

#include "core/kernel.h"

namespace precast::cpu {

using Entry = void (*)(const int64_t* arguments, void* shared, int64_t x, int64_t y);

// The image stays in memory until the process ends. Throws std::invalid_argument if it is
// malformed.
Entry load_image(const Kernel& kernel);

}  // namespace precast::cpu
