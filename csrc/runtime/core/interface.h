// An operator's signature, once it is bound to some of its sizes.
#pragma once

#include "core/signature.h"

namespace precast {

inline constexpr int64_t kLargestSize = int64_t{1} << 40;  // far beyond any device's memory
inline constexpr int64_t kAlignedAddress = 256;  // which stands in for one that is not yet known

using GivenSizes = std::vector<std::pair<std::string, int64_t>>;

// The sizes that are left open are read from each call's shapes.
struct Interface {
  struct OpenSize {
    size_t slot, operand, axis;
  };

  // With `is_flat`, a contiguous array of any shape will do if it has the right element count, and
  // a tensor whose `ndim` is negative stands for just the right array at its address.
  Interface(const Signature& signature, const GivenSizes& sizes, int64_t processors, bool is_flat);

  // Whether the slot has one value in every call.
  bool is_settled(size_t slot) const;

  // Such as "rms_norm at rows = 3, n = 4096". Open sizes are left out unless `is_call`.
  std::string describe(const Values& values, bool is_call) const;

  const Signature& signature;
  std::vector<Operand> operands;  // the signature's, or a variant's in their place
  std::vector<OpenSize> open_sizes;
  Values settled;  // and in the other slots, what stands in for a call's values
  bool is_flat;
};

}  // namespace precast
