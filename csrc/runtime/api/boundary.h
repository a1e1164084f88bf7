// What every function of the C ABI does: null checks, struct versions, and exceptions as statuses.
#pragma once

#include <cstring>
#include <new>

#include "core/error.h"
#include "core/pack.h"
#include "private_api.h"

struct precast_pack {
  std::shared_ptr<const precast::Pack> pack;
  // The pack's own, unless it is of format 1.
  std::shared_ptr<const std::vector<precast::Operator>> operators;
};

namespace precast {

// Makes the message this thread's last error.
precast_status failed(precast_status status, const char* message) noexcept;

template <typename Body>
precast_status guarded(Body body) noexcept {
  try {
    body();
    return PRECAST_OK;
  } catch (const Error& error) {
    return failed(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return failed(PRECAST_INTERNAL_ERROR, "the host is out of memory: free some, and call again");
  } catch (const std::exception& error) {
    return failed(PRECAST_INTERNAL_ERROR, error.what());
  }
}

template <typename Value>
Value& required(Value* pointer, const char* name) {
  if (!pointer) fail(PRECAST_INPUT_ERROR, name, " is null: pass a valid pointer");
  return *pointer;
}

// Every argument struct grows by a multiple of this many bytes.
inline constexpr size_t kStructStep = 8;

// Fields that an older caller does not know are zero.
template <typename Struct>
Struct versioned(const Struct* pointer, const char* name) {
  const size_t size = required(pointer, name).struct_size;
  if (size == sizeof(Struct)) return *pointer;
  if (size == 0 || size % kStructStep != 0 || size > sizeof(Struct)) {
    fail(PRECAST_INPUT_ERROR, name, "->struct_size is ", size, ", not ", sizeof(Struct),
         ": set it with sizeof, and use a library as new as the header");
  }
  Struct filled{};
  std::memcpy(&filled, pointer, size);
  return filled;
}

}  // namespace precast
