// Errors, whose messages say the cause and the fix.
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
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(precast_status status, const Parts&... parts) {
  throw Error(status, joined(parts...));
}

// The texts of the items, with commas between them.
template <typename Items, typename TextOf>
std::string listed(const Items& items, TextOf text_of) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + std::string(text_of(item));
  return text;
}

template <typename Texts>
std::string listed(const Texts& texts) {
  return listed(texts, [](const std::string& text) { return text; });
}

}  // namespace precast
