// Lets a variant of another operator run one of the pack's matmuls as a step.
#pragma once

#include "core/steps.h"

namespace precast {

MatmulLoader matmul_loader(const std::shared_ptr<const Pack>& pack, const Device& device);

}  // namespace precast
