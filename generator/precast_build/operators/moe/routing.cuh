// The kernels around the experts' two products. templates/work.py describes pairs and the table.
namespace precast {

constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kRun = 8;  // the 16-bit numbers in one load or store

struct Routing {
  long long ids;
  int has_wide_ids;
  long long map;
  int routed, experts, top_k;

  __device__ int expert(int pair) const {
    return static_cast<int>(expert_of(ids, has_wide_ids, map, routed, experts, pair));
  }

  // Of every `stride`-th pair, or -1 from `stop` on. No load waits for another pair's.
  template <int count>
  __device__ void experts_of(int first, int stride, int stop, int (&found)[count]) const {
    long long all[count];
#pragma unroll
    for (int turn = 0; turn < count; ++turn) {
      const int pair = first + turn * stride;
      all[turn] = pair < stop ? id_of(ids, has_wide_ids, pair) : -1;
    }
#pragma unroll
    for (int turn = 0; turn < count; ++turn) {
      found[turn] = static_cast<int>(local_expert(all[turn], map, routed, experts));
    }
  }
};

// 16-bit floats, as bits.
struct Halves {
  int is_float16;

  __device__ float widen(unsigned short bits) const {
    return is_float16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
  }
  __device__ unsigned short narrow(float value) const {
    return is_float16 ? __half_as_ushort(__float2half_rn(value))
                      : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
};

union Run {
  uint4 whole;
  unsigned pairs[kRun / 2];
  unsigned short numbers[kRun];
};

// As E4M3 or int8, which saturate.
__device__ unsigned short two_codes(float low, float high, int is_fp8) {
#if __CUDA_ARCH__ >= 890
  if (is_fp8) {
    unsigned short both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    return both;
  }
#endif
  const auto code = [](float value) { return max(min(__float2int_rn(value), 127), -128) & 0xFF; };
  return code(low) | code(high) << 8;
}

// One of the two addresses is 0.
struct Weights {
  const float* wide;
  const unsigned short* narrow;

  __device__ float of(int pair, Halves halves) const {
    return wide ? wide[pair] : halves.widen(narrow[pair]);
  }
};

// The sums over the threads before this one.
__device__ int2 sums_before(int2 own, int2* of_warps) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sums = own;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sums.x, distance);
    const int y = __shfl_up_sync(kAllLanes, sums.y, distance);
    if (lane >= distance) sums = {sums.x + x, sums.y + y};
  }
  if (lane == 31) of_warps[warp] = sums;
  __syncthreads();
  const int2 earlier = lane < warp ? of_warps[lane] : int2{0, 0};
  return {sums.x - own.x + __reduce_add_sync(kAllLanes, earlier.x),
          sums.y - own.y + __reduce_add_sync(kAllLanes, earlier.y)};
}

// Calls `use(pair, expert)` for each of these pairs that has an expert. A thread's loads overlap.
template <typename Use>
__device__ void for_each_pair(const Routing& routing, int start, int stop, Use use) {
  constexpr int kAtOnce = 8;
  for (int first = start + threadIdx.x; first < stop; first += kAtOnce * blockDim.x) {
    int experts[kAtOnce];
    routing.experts_of(first, blockDim.x, stop, experts);
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      if (experts[turn] >= 0) use(first + turn * blockDim.x, experts[turn]);
    }
  }
}

// Every block counts all the pairs, which is quicker than exchanging counts, and then lists its own
// share of them. The order within an expert varies between runs, but no result depends on it.
__device__ void sort(const Routing& routing, int pair_count, int tile_tokens, int route_count,
                     int4* routes, int* pairs, int* tokens) {
  extern __shared__ int counters[];
  __shared__ int2 of_warps[32];
  __shared__ int routes_used;
  // Each expert's pairs before this block's, which then become its next place in the list.
  int* const earlier = counters;
  int* const later = counters + routing.experts;
  const int own_count = (pair_count - 1) / gridDim.x + 1, own_first = blockIdx.x * own_count;
  const int own_stop = own_first + min(own_count, pair_count - own_first);
  for (int index = threadIdx.x; index < 2 * routing.experts; index += blockDim.x) {
    counters[index] = 0;
  }
  __syncthreads();
  await_previous_kernel();
  for_each_pair(routing, 0, pair_count, [&](int pair, int expert) {
    atomicAdd(&(pair < own_first ? earlier : later)[expert], 1);
  });
  __syncthreads();

  const int share = (routing.experts + blockDim.x - 1) / blockDim.x;
  const int first = threadIdx.x * share, stop = min(first + share, routing.experts);
  const auto tiles_for = [&](int count) { return (count + tile_tokens - 1) / tile_tokens; };
  int2 own = {0, 0};  // pairs and routes
  for (int expert = first; expert < stop; ++expert) {
    const int count = earlier[expert] + later[expert];
    own = {own.x + count, own.y + tiles_for(count)};
  }
  int2 next = sums_before(own, of_warps);
  for (int expert = first; expert < stop; ++expert) {
    const int count = earlier[expert] + later[expert], tiles = tiles_for(count);
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      routes[next.y + tile] = {expert, next.x, count, next.y};
    }
    earlier[expert] += next.x;
    next = {next.x + count, next.y + tiles};
  }
  if (threadIdx.x == blockDim.x - 1) routes_used = next.y;
  __syncthreads();

  const int unused = routes_used + blockIdx.x * blockDim.x + threadIdx.x;
  for (int route = unused; route <= route_count; route += gridDim.x * blockDim.x) {
    routes[route] = {routes_used, 0, 0, 0};
  }
  for_each_pair(routing, own_first, own_stop, [&](int pair, int expert) {
    const int place = atomicAdd(&earlier[expert], 1);
    pairs[place] = pair;
    tokens[place] = pair / routing.top_k;
  });
}

// The columns of a product's x. Strides count elements.
struct Columns {
  const unsigned short* data;
  long long row_stride, column_stride;
  int count;
  int padding;       // what the prepared weight has beyond `count`. Without `order` it comes first
  const int* order;  // the first expert's column at each position, or -1
  long long order_stride;
};

// A block writes one row, in the order of the weight's columns and padded with zeros. With
// `is_by_pair` the row is a pair's, which its weight multiplies if there are `weights`.
__device__ void gather(const Routing& routing, const Columns& columns, int is_by_pair,
                       int pairs_per_source, Weights weights, Halves halves, int width,
                       unsigned short* target) {
  await_previous_kernel();
  const int row = blockIdx.x, expert = is_by_pair ? routing.expert(row) : 0;
  if (expert < 0) return;
  const bool is_weighted = weights.wide || weights.narrow;
  const float weight = is_weighted ? weights.of(row, halves) : 1;
  const unsigned short* source = columns.data + row / pairs_per_source * columns.row_stride;
  const int positions = columns.count + columns.padding;
  const int* order = columns.order + expert * columns.order_stride;
  for (int first = threadIdx.x * kRun; first < width; first += blockDim.x * kRun) {
    Run run;
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      const int position = first + index;
      int column = -1;
      if (position < positions) column = columns.order ? order[position] : position - columns.padding;
      const bool exists = column >= 0 && column < columns.count;
      unsigned short bits = exists ? source[column * columns.column_stride] : 0;
      if (is_weighted && exists) bits = halves.narrow(halves.widen(bits) * weight);
      run.numbers[index] = bits;
    }
    *reinterpret_cast<uint4*>(target + static_cast<long long>(row) * width + first) = run.whole;
  }
}

// What the matmul's kernel does for groups of 128 columns, bit for bit, but for aligned rows of any
// length at the memory's full rate. `columns` is a multiple of `kRun`, and so is `stride`.
// If it `is_early`, x was written before the previous kernel's own wait ended. The two then run side
// by side, and one block's wait keeps the next kernel from starting before both have ended.
__device__ void quantize_groups(const unsigned short* x, long long stride, int rows, int columns,
                                int groups, Halves halves, int is_fp8, int is_early,
                                uint4* codes, float* scales) {
  constexpr int kLanes = 8, kRuns = 2;  // of a group, and of a lane
  const long long member = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  const unsigned group = static_cast<unsigned>(member / kLanes), row = group / groups;
  const int first = ((group - row * groups) * kLanes + threadIdx.x % kLanes) * kRuns * kRun;
  if (!is_early) await_previous_kernel();
  Run runs[kRuns] = {};
  unsigned largest = 0;  // Magnitudes are in the order of their bits, with NaN last.
#pragma unroll
  for (int turn = 0; turn < kRuns; ++turn) {
    const int column = first + turn * kRun;
    if (row < rows && column < columns) {
      runs[turn].whole = *reinterpret_cast<const uint4*>(x + row * stride + column);
    }
  }
#pragma unroll
  for (int index = 0; index < kRuns * kRun; index += 2) {
    largest = __vmaxu2(largest, runs[index / kRun].pairs[index % kRun / 2] & 0x7FFF7FFF);
  }
  largest = max(largest >> 16, largest & 0xFFFF);
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
  if (row >= rows) return;
  const float fitted = __fdiv_rn(halves.widen(largest), is_fp8 ? 448.0f : 127.0f);
  const float scale = __uint_as_float(max(__float_as_uint(fitted), __float_as_uint(0x1p-126f)));
  const float inverse = __frcp_rn(scale);
  if (threadIdx.x % kLanes == 0) scales[group] = scale;
  Run result;
#pragma unroll
  for (int index = 0; index < kRuns * kRun; index += 2) {
    const unsigned short* two = runs[index / kRun].numbers + index % kRun;
    result.numbers[index / 2] = two_codes(__fmul_rn(halves.widen(two[0]), inverse),
                                          __fmul_rn(halves.widen(two[1]), inverse), is_fp8);
  }
  codes[member] = result.whole;
}

// Adds a token's results in float32, in the order of its slots. Without `weights` each counts once.
// The routing was written before the previous kernel's own wait ended, so it is read ahead of this.
__device__ void add(const Routing& routing, Weights weights, Halves halves,
                    const unsigned short* results, int result_width, int hidden, unsigned short* y) {
  constexpr int kAtOnce = 8;
  const int lane = threadIdx.x % 32, token = blockIdx.x;
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * kRun;
  float totals[kRun] = {};
  for (int slot = 0; slot < routing.top_k; slot += kAtOnce) {
    const int first_pair = token * routing.top_k + slot;
    const bool has_slot = lane < kAtOnce && slot + lane < routing.top_k;
    float weight = 1;
    if (has_slot && (weights.wide || weights.narrow)) weight = weights.of(first_pair + lane, halves);
    const unsigned present =
        __ballot_sync(kAllLanes, has_slot && routing.expert(first_pair + lane) >= 0);
    await_previous_kernel();
    Run runs[kAtOnce];
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      if (!(present >> turn & 1) || first >= hidden) continue;
      const unsigned short* row = results + static_cast<long long>(first_pair + turn) * result_width;
      runs[turn].whole = __ldcs(reinterpret_cast<const uint4*>(row + first));
    }
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      const float factor = __shfl_sync(kAllLanes, weight, turn);
      if (!(present >> turn & 1) || first >= hidden) continue;
#pragma unroll
      for (int index = 0; index < kRun; ++index) {
        totals[index] = fmaf(halves.widen(runs[turn].numbers[index]), factor, totals[index]);
      }
    }
  }
  Run run;
#pragma unroll
  for (int index = 0; index < kRun; ++index) run.numbers[index] = halves.narrow(totals[index]);
  unsigned short* target = y + static_cast<long long>(token) * hidden + first;
  if (first + kRun <= hidden && reinterpret_cast<unsigned long long>(target) % 16 == 0) {
    *reinterpret_cast<uint4*>(target) = run.whole;
    return;
  }
#pragma unroll
  for (int index = 0; index < kRun; ++index) {
    if (first + index < hidden) target[index] = run.numbers[index];
  }
}

}  // namespace precast
