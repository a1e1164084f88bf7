// A caller's 16-bit array, seen as rows.
#pragma once

#include <cstdint>
#include <string>

#include "precast.h"

namespace precast {

inline constexpr int64_t kElementBytes = 2;
inline constexpr int kMaxAxes = 32;

const char* dtype_name(int64_t dtype);
std::string shape_text(const precast_tensor& tensor);

struct Axis {
  int64_t size, stride;
};

// Half-open, in bytes.
struct Span {
  int64_t begin, end;
  bool intersects(const Span& other) const { return begin < other.end && other.begin < end; }
};

struct Rows {
  // Checks the dtype, and that the last axis has `columns` elements.
  Rows(const precast_tensor& tensor, const char* name, int32_t dtype, int64_t columns);

  void check_address(const char* name) const;

  // Whether the rows are contiguous and lie `stride()` apart without overlapping.
  bool is_matrix() const;
  int64_t stride() const { return rank ? axes[0].stride : column.size; }
  bool overlaps(const Rows& other) const;

  int64_t address, count = 1;
  Axis column;
  Axis axes[kMaxAxes];  // innermost first, merged where possible, without those of size 1
  int rank = 0;
  Span span;
};

}  // namespace precast
