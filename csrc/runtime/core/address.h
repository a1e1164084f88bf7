// Addresses in GPU memory, which are integers here because the host never reads through them.
#pragma once

#include <cstdint>

#include "core/error.h"

namespace precast {

inline constexpr int64_t kAlignment = 16;

inline int64_t address_of(const void* pointer) { return reinterpret_cast<int64_t>(pointer); }

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// Half-open, in bytes.
struct Span {
  int64_t begin = 0, end = 0;
  bool intersects(const Span& other) const { return begin < other.end && other.begin < end; }
};

inline void check_buffer(const void* pointer, const char* name) {
  if (!pointer || address_of(pointer) % kAlignment) {
    fail(PRECAST_INPUT_ERROR, name, " is null or unaligned: pass GPU memory aligned to ",
         kAlignment, " bytes");
  }
}

}  // namespace precast
