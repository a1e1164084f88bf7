#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "precast.h"

namespace precast {

// Caught at the C ABI, where it becomes a status and a message.
struct Error : std::runtime_error {
  Error(precast_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  precast_status status;
};

template <typename... Parts>
[[noreturn]] void fail(precast_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

}  // namespace precast
