// The launches of a routine for one case. A sequence never changes, so threads can share it.
#pragma once

#include "launch.h"
#include "private_api.h"

namespace precast {

class Sequence {
 public:
  Sequence(const std::shared_ptr<const Pack>& pack, const precast_private_sequence_desc& desc);

  void run(const int64_t* addresses, size_t count, CUstream stream) const;

 private:
  struct Step {
    LoadedKernel kernel;
    Variables variables;  // as if every address were 0
    std::vector<std::pair<int64_t Variables::*, size_t>> addressed;  // by the address to add
  };

  Step bind(const std::shared_ptr<const Pack>& pack, const precast_private_launch& launch) const;

  const Device& device_;
  size_t address_count_;
  std::vector<Step> steps_;
};

}  // namespace precast
