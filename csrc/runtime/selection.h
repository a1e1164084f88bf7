// Which of a family's schedules serves each M.
#pragma once

#include "launch.h"

namespace precast {

// A schedule and a split that can run on the device.
struct Option {
  const Variant* variant;
  LoadedKernel kernel;
  int64_t split, usable_processors;
};

struct Choice {
  int64_t largest_m;
  Option option;
  const Record* record;  // null where the model chose
};

// Ascending in `largest_m`; the last also serves every larger M. `shape` holds N and the padded K.
std::vector<Choice> choose(const std::vector<Option>& options, const Family& family,
                           const Device& device, int64_t k, const Variables& shape);

// The options that give the same bits, of whichever arithmetic is fastest over small and large M.
std::vector<Option> with_one_arithmetic(const std::vector<Option>& options, const Variables& shape);

const char* origin(const Choice& choice, const Device& device);

}  // namespace precast
