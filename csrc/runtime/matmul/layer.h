// A checked description of a weight, with the sizes that follow from the family that serves it.
#pragma once

#include "matmul/resolution.h"
#include "matmul/variables.h"

namespace precast {

inline constexpr int64_t kMaxSize = (int64_t{1} << 31) - 256;  // tiles may overhang, within int32

// Throws at anything that no pack could serve.
const precast_weight_desc& checked(const precast_weight_desc& desc);

struct Layer {
  Layer(const precast_weight_desc& desc, const Resolution& resolution);

  // What every kernel but a matmul is told: those see `width` as their K.
  Variables variables() const;

  // The column order follows the pack's own layout in a prepared weight. 0 if there is none.
  int64_t column_order(int64_t prepared) const { return ordered ? prepared + order_offset : 0; }

  const Family& family;
  const Served& served;
  int32_t activation;
  int64_t n, k, group_size, group_offset, block_rows;
  bool ordered;
  int64_t positions;  // columns, and the padding before and among them
  int64_t width;      // and the padding after them too
  int64_t x_groups;   // the scales that a token may have
  int64_t order_offset = 0, prepared_bytes = 0;
};

}  // namespace precast
