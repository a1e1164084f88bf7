// Runs CUDA kernels on the CPU, a coroutine for each thread. A warp runs as far as it can before
// the next one starts, so a missing barrier gives wrong results.
#pragma once

#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#undef __launch_bounds__
#define __launch_bounds__(...)
#define __noinline__
#define shared_memory (*block_memory)

inline uint3 threadIdx, blockIdx, blockDim, gridDim;
inline char (*block_memory)[];

// By value, unlike std::min: CUTLASS declares constants that it never defines.
template <typename Number>
Number min(Number left, Number right) {
  return left < right ? left : right;
}

namespace simulator {

constexpr int kLanes = 32, kMostWarps = 32, kStackBytes = 1 << 15;

struct Barrier {
  int arrived = 0, phase = 0;

  int arrive(int threads) {
    if (++arrived < threads) return phase;
    arrived = 0;
    return phase++;
  }
};

struct Warp {
  Barrier barrier;
  uint64_t offers[2][kLanes][6];  // by phase, so that one barrier does for an exchange
};

struct Block {
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<uint4> memory;
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  const Barrier* awaited;
  int phase, cluster_phase;
  bool done;
};

inline std::vector<Block> blocks;  // of one cluster
inline Barrier cluster;
inline Block* block;
inline Thread* thread;
inline ucontext_t scheduler;
inline std::function<void()> body;
inline std::vector<std::pair<uintptr_t, uintptr_t>> arrays;
inline int faults;

inline void wait(const Barrier& barrier, int phase) {
  thread->awaited = &barrier;
  thread->phase = phase;
  if (barrier.phase == phase) swapcontext(&thread->context, &scheduler);
}

inline int lanes_in_warp() { return min<int>(kLanes, blockDim.x - threadIdx.x / kLanes * kLanes); }

// Gives each lane what all the lanes offer.
template <typename Offer>
auto exchange(const Offer& offer) {
  Warp& warp = block->warps[threadIdx.x / kLanes];
  auto* offers = warp.offers[warp.barrier.phase % 2];
  static_assert(sizeof offer <= sizeof *offers);
  std::memcpy(offers[threadIdx.x % kLanes], &offer, sizeof offer);
  wait(warp.barrier, warp.barrier.arrive(lanes_in_warp()));
  return [offers](int lane) -> const Offer& { return *reinterpret_cast<Offer*>(offers[lane]); };
}

inline bool may_read(const void* pointer, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto holds = [&](auto array) {
    return array.first <= address && address + bytes <= array.second;
  };
  const bool allowed = address % bytes == 0 && std::any_of(arrays.begin(), arrays.end(), holds);
  faults += !allowed;
  return allowed;
}

inline void run_cluster(unsigned first_z, int size, int shared_bytes) {
  static Thread threads[8][1024];
  const uint4 nan{~0u, ~0u, ~0u, ~0u};
  blocks.assign(size, {{}, std::vector<Warp>(kMostWarps), std::vector(shared_bytes / 16, nan)});
  for (int rank = 0; rank < size; ++rank) {
    for (unsigned number = 0; number < blockDim.x; ++number) {
      Thread& fresh = threads[rank][number];
      getcontext(&fresh.context);
      fresh.context.uc_stack = {fresh.stack.get(), 0, kStackBytes};
      fresh.context.uc_link = &scheduler;
      makecontext(&fresh.context, [] { body(), thread->done = true; }, 0);
      fresh.awaited = nullptr;
      fresh.done = false;
    }
  }
  size_t unfinished = size * blockDim.x;
  const auto step_warp = [&](int rank, unsigned first) {
    bool moved = false;
    for (threadIdx.x = first; threadIdx.x < min(first + kLanes, blockDim.x); ++threadIdx.x) {
      thread = &threads[rank][threadIdx.x];
      if (thread->done || (thread->awaited && thread->awaited->phase == thread->phase)) continue;
      swapcontext(&scheduler, &thread->context);
      unfinished -= thread->done;
      moved = true;
    }
    return moved;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < size; ++rank) {
      block = &blocks[rank];
      blockIdx.z = first_z + rank;
      block_memory = reinterpret_cast<char (*)[]>(block->memory.data());
      for (unsigned first = 0; first < blockDim.x; first += kLanes) {
        while (step_warp(rank, first)) moved = true;
      }
      const auto is_done = [](const Thread& item) { return item.done; };
      if (std::all_of(threads[rank], threads[rank] + blockDim.x, is_done)) {
        std::fill(block->memory.begin(), block->memory.end(), nan);
      }
    }
  }
  faults += unfinished;
}

// A float is given as the bits of a double.
template <typename Parameter>
Parameter argument(const int64_t* fact) {
  if constexpr (std::is_floating_point_v<Parameter>) {
    double number;
    std::memcpy(&number, fact, sizeof number);
    return number;
  } else {
    return (Parameter)*fact;
  }
}

// `facts` holds grid.x, grid.z, cluster.z, threads, shared bytes, and then the arguments.
// Returns the number of forbidden reads and of threads that hang.
template <typename... Parameters>
int launch(void (*kernel)(Parameters...), const int64_t* facts, const uintptr_t* bounds,
           int count) {
  arrays.clear();
  for (int i = 0; i < count; ++i) arrays.emplace_back(bounds[2 * i], bounds[2 * i + 1]);
  gridDim = {unsigned(facts[0]), 1, unsigned(facts[1])};
  blockDim = {unsigned(facts[3]), 1, 1};
  body = [=] {
    const int64_t* next = facts + 5;
    std::apply(kernel, std::tuple<Parameters...>{argument<Parameters>(next++)...});
  };
  faults = 0;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned z = 0; z < gridDim.z; z += facts[2]) run_cluster(z, facts[2], facts[4]);
  }
  return faults;
}

}  // namespace simulator

inline void __syncthreads() {
  simulator::wait(simulator::block->barrier, simulator::block->barrier.arrive(blockDim.x));
}
inline void __cluster_barrier_arrive() {
  simulator::thread->cluster_phase =
      simulator::cluster.arrive(simulator::blocks.size() * blockDim.x);
}
inline void __cluster_barrier_arrive_relaxed() { __cluster_barrier_arrive(); }
inline void __cluster_barrier_wait() {
  simulator::wait(simulator::cluster, simulator::thread->cluster_phase);
}
inline const void* __cluster_map_shared_rank(const void* address, int rank) {
  const auto offset = static_cast<const char*>(address) - *block_memory;
  return reinterpret_cast<char*>(simulator::blocks.at(rank).memory.data()) + offset;
}
inline unsigned __shfl_sync(unsigned, unsigned value, int lane) {
  return simulator::exchange(value)(lane);
}
inline unsigned __umulhi(unsigned left, unsigned right) { return uint64_t{left} * right >> 32; }

// CUTLASS declares this only for nvcc, and names it in templates that are not used here.
namespace cutlass::arch {
int LaneId();
}

// In place of targets/cuda/functions.cuh, which is PTX.
namespace precast_functions {
enum Code { kNone, kRelu };
}
inline void apply_function(int code, float& first, int count) {
  const auto logistic = [](double z) { return 1 / (1 + std::exp(-z)); };
  for (float* value = &first; value < &first + count; ++value) {
    const double z = *value;
    const double results[] = {z,
                              z < 0 ? 0 : z,
                              z * std::erfc(-z / std::sqrt(2.0)) / 2,
                              z * logistic(std::sqrt(8 / M_PI) * (z + 0.044715 * z * z * z)),
                              z * logistic(z),
                              logistic(z),
                              z * std::clamp(z / 6 + 0.5, 0.0, 1.0)};
    *value = results[code];
  }
}
