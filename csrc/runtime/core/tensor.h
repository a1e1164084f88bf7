// A caller's array, seen as rows. Every stride here counts bytes.
#pragma once

#include <cstdint>
#include <string>

#include "core/address.h"

namespace precast {

inline constexpr int kMaxAxes = 32;

std::string shape_text(const precast_tensor& tensor);

struct Axis {
  int64_t size, stride;
};

struct Rows {
  // Checks that the last axis has `columns` elements.
  Rows(const precast_tensor& tensor, const char* name, int64_t columns);
  // Each element is a row by itself.
  Rows(const precast_tensor& tensor, const char* name);

  void check_address(const char* name) const;

  // Whether the rows are contiguous and lie `stride()` apart without overlapping.
  bool is_matrix() const;
  int64_t row_bytes() const { return column.size * element_bytes; }
  int64_t stride() const { return rank ? axes[0].stride : row_bytes(); }
  bool overlaps(const Rows& other) const;

  int32_t dtype;
  int64_t element_bytes, address, count = 1;
  Axis column;
  Axis axes[kMaxAxes];  // innermost first, merged where possible, without those of size 1
  int rank = 0;
  Span span;

 private:
  // How long a run holds all its bytes, if their addresses are taken modulo the period.
  int64_t run_bytes(int64_t period) const;
  void read(const precast_tensor& tensor, const char* name, int row_axes);
};

}  // namespace precast
