// Which of a pack's families serves a weight on a GPU.
#pragma once

#include "core/device.h"
#include "precast.h"

namespace precast {

struct Resolution {
  const Family* family;
  const Served* served;
};

// Throws an error that says what the pack does hold.
Resolution resolve(const Pack& pack, const DeviceFacts& device, const precast_weight_desc& desc);

}  // namespace precast
