// What TVM's CUDA needs beyond simulator.h.
#pragma once

#include "simulator.h"

#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define CUDART_INF_F INFINITY
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline unsigned __activemask() { return ~0u >> (simulator::kLanes - simulator::lanes_in_warp()); }

// A lane that the mask leaves out gives no number.
template <typename Number>
Number shuffle(unsigned mask, Number value, unsigned lane) {
  simulator::faults += !(mask >> threadIdx.x % 32 & 1);
  const auto offers = simulator::exchange(value);
  if ((mask & __activemask()) >> lane & 1) return offers(lane);
  std::memset(&value, 0xFF, sizeof value);
  return value;
}
template <typename Number>
Number __shfl_sync(unsigned mask, Number value, unsigned lane, unsigned width) {
  return shuffle(mask, value, threadIdx.x % 32 / width * width + lane % width);
}
template <typename Number>
Number __shfl_down_sync(unsigned mask, Number value, unsigned distance, unsigned width) {
  const unsigned lane = threadIdx.x % 32;
  return shuffle(mask, value, lane % width + distance < width ? lane + distance : lane);
}
template <typename Number>
Number __shfl_xor_sync(unsigned mask, Number value, unsigned bits) {
  return shuffle(mask, value, threadIdx.x % 32 ^ bits);
}

// A warp's first lane does all the work of its matrix instructions.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Use, int, int, int, typename Number, typename Layout = row_major>
struct fragment {
  float at[16][16];
};

template <typename Work>
void for_each_element(Work work) {
  if (threadIdx.x % 32 == 0)
    for (int i = 0; i < 256; ++i) work(i / 16, i % 16);
}

template <typename Sums>
void fill_fragment(Sums& sums, float value) {
  for_each_element([&](int i, int j) { sums.at[i][j] = value; });
}

template <typename Use, typename Number, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, Number, Layout>& to, const Number* from, int step) {
  constexpr bool by_rows = std::is_same_v<Layout, row_major>;
  for_each_element([&](int i, int j) { to.at[i][j] = from[by_rows ? i * step + j : j * step + i]; });
}

template <typename Sums, typename A, typename B>
void mma_sync(Sums& sums, const A& a, const B& b, const Sums& before) {
  for_each_element([&](int i, int j) {
    sums.at[i][j] = before.at[i][j];
    for (int k = 0; k < 16; ++k) sums.at[i][j] += a.at[i][k] * b.at[k][j];
  });
}

template <typename Sums>
void store_matrix_sync(float* to, const Sums& sums, int step, layout_t) {
  for_each_element([&](int i, int j) { to[i * step + j] = sums.at[i][j]; });
}

}  // namespace nvcuda::wmma

// The simulator numbers a block's threads along one axis, and kernels see three.
inline uint3 block_shape;
inline uint3 thread_in_block() {
  const unsigned number = threadIdx.x, line = number / block_shape.x;
  return {number % block_shape.x, line % block_shape.y, line / block_shape.y};
}
#define threadIdx thread_in_block()
