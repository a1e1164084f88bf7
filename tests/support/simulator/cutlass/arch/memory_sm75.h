// Stands in for CUTLASS's header of this name: ldmatrix.
#pragma once

#include "cutlass/array.h"
#include "cutlass/layout/matrix.h"

namespace cutlass::arch {

template <typename Layout, int kMatrices>
void ldsm(Array<unsigned, kMatrices>& result, const void* row) {
  const auto rows = simulator::exchange(static_cast<const uint16_t*>(row));
  const int line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int matrix = 0; matrix < kMatrices; ++matrix) {
    const auto element = [&](int place) -> unsigned {
      return std::is_same_v<Layout, layout::RowMajor> ? rows(8 * matrix + line)[place]
                                                      : rows(8 * matrix + place)[line];
    };
    result[matrix] = element(pair) | element(pair + 1) << 16;
  }
}

}  // namespace cutlass::arch
