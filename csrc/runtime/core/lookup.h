// Finds the operator that a caller names.
#pragma once

#include "core/device.h"

namespace precast {

using GivenAttributes = std::vector<std::pair<std::string, std::string>>;

// The newest architecture's row of the one operator that has the name and the attributes. Throws an
// error that says what the pack does hold.
const Operator& find_operator(const Pack& pack, const std::vector<Operator>& operators,
                              const std::string& name, const GivenAttributes& attributes,
                              const DeviceFacts& device);

}  // namespace precast
