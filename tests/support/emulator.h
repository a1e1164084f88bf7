// Just enough of CUDA for a host compiler to run the kernels that dlight emits. Each thread of a
// block is a coroutine, which runs until it waits. A wait that can never end aborts the program.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef CUDART_INF_F
#define CUDART_INF_F INFINITY
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline uint3 threadIdx, blockIdx;

namespace emulator {

constexpr unsigned kMostThreads = 1024, kStackBytes = 1 << 16;
struct Barrier {
  unsigned arrived, round;
};
inline ucontext_t scheduler, contexts[kMostThreads];
inline Barrier block_barrier, warp_barriers[kMostThreads / 32];
inline unsigned threads, finished, events;
inline float offered[kMostThreads];
inline unsigned char* dynamic_shared;
inline std::function<void()> kernel;

[[noreturn]] inline void fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}

inline void wait(Barrier& barrier, unsigned members) {
  const unsigned round = barrier.round;
  ++events;
  if (++barrier.arrived == members) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&contexts[threadIdx.x], &scheduler);
}

inline unsigned lanes() { return std::min(32u, threads - threadIdx.x / 32 * 32); }

// A lane that the mask leaves out gives no number.
inline float shuffle(unsigned mask, float value, unsigned lane) {
  const unsigned warp = threadIdx.x / 32;
  if (!(mask >> threadIdx.x % 32 & 1)) fail("a shuffle's mask lacks its own lane");
  offered[threadIdx.x] = value;
  wait(warp_barriers[warp], lanes());
  value = lane < lanes() && mask >> lane & 1 ? offered[warp * 32 + lane] : NAN;
  wait(warp_barriers[warp], lanes());
  return value;
}

inline void run_block(bool backwards) {
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  std::vector<bool> done(threads);
  for (unsigned thread = 0; thread < threads; ++thread) {
    getcontext(&contexts[thread]);
    contexts[thread].uc_stack = {&stacks[thread * kStackBytes], 0, kStackBytes};
    contexts[thread].uc_link = &scheduler;
    makecontext(&contexts[thread], [] { kernel(), ++finished, ++events; }, 0);
  }
  for (finished = 0; finished < threads;) {
    events = 0;
    for (unsigned turn = 0; turn < threads; ++turn) {
      const unsigned thread = threadIdx.x = backwards ? threads - 1 - turn : turn, before = finished;
      if (!done[thread]) swapcontext(&scheduler, &contexts[thread]);
      if (finished > before) done[thread] = true;
    }
    if (!events) fail("some threads never reach a barrier or shuffle");
  }
}

// Threads take turns in either order, so that a missing barrier changes the result.
inline void launch(std::function<void()> body, dim3 grid, unsigned block, unsigned shared_bytes) {
  if (grid.y > 65535 || grid.z > 65535 || block > kMostThreads) fail("too large a launch");
  kernel = body, threads = block;
  bool backwards = false;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
        std::vector<unsigned char> shared(shared_bytes + 1024, 0xff);
        dynamic_shared = shared.data();
        run_block(backwards = !backwards);
        if (std::count(shared.begin() + shared_bytes, shared.end(), 0xff) != 1024)
          fail("a write beyond dynamic shared memory");
      }
}

// Becomes whichever pointer or integer a kernel's parameter is.
struct Argument {
  long long value;
  template <typename Type>
  operator Type() const { return (Type)value; }
};

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, emulator::threads); }
inline unsigned __activemask() { return ~0u >> (32 - emulator::lanes()); }
inline float __shfl_sync(unsigned mask, float value, unsigned lane, unsigned width) {
  return emulator::shuffle(mask, value, threadIdx.x % 32 / width * width + lane % width);
}
inline float __shfl_down_sync(unsigned mask, float value, unsigned distance, unsigned width) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::shuffle(mask, value, lane % width + distance < width ? lane + distance : lane);
}

// In place of emit/functions.cuh, which is PTX and is tested on a GPU.
inline void apply_function(int code, float& x, int) {
  const auto logistic = [](double z) { return 1 / (1 + std::exp(-z)); };
  const double z = x;
  const double results[] = {z,
                            z < 0 ? 0 : z,
                            z * std::erfc(-z / std::sqrt(2.0)) / 2,
                            z * logistic(std::sqrt(8 / M_PI) * (z + 0.044715 * z * z * z)),
                            z * logistic(z),
                            logistic(z),
                            z * std::clamp(z / 6 + 0.5, 0.0, 1.0)};
  x = results[code];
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
