// A program's weights in a device's memory, as its calls take them.
#pragma once

#include "model/bound_call.h"

namespace precast::model {

// A device's memory, which is freed with this object.
class Allocation {
 public:
  // The device must be current.
  Allocation(const Device& device, int64_t bytes);
  ~Allocation();
  Allocation(const Allocation&) = delete;

  int64_t address() const { return round_up(start_, kBufferAlignment); }

 private:
  const Device& device_;
  const int64_t start_;
};

struct Weights {
  std::unique_ptr<Allocation> memory;
  int64_t bytes = 0;
  std::vector<Region> regions;                  // by buffer, for the weights that calls read
  std::vector<std::optional<Region>> laid_out;  // by call
};

// Reads the constants, runs the setup and lays weights out, and waits for all that. It keeps only
// what the calls read, and holds anything else only while a step needs it.
Weights load_weights(const File& file, const Program& program, const Site& site);

}  // namespace precast::model
