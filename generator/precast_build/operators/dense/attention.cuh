// Attention without a cache, on mma.sync. A block has 64 queries of one head, 16 for each warp, and
// walks over the keys in tiles of 64. The next tile arrives while it works on one.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/arch/memory_sm75.h>
#include <cutlass/arch/memory_sm80.h>
#include <cutlass/arch/mma_sm80.h>
#include <math.h>
#include <string.h>

#include <type_traits>

namespace attention {

constexpr int kTile = 64, kThreads = 128, kVector = 8;
constexpr float kLog2E = 1.44269504f;

// An operand's axes are the sequence, the head, and the query or the key.
template <typename Element>
struct Strided {
  const Element* data;
  int sequence, head, row;

  __device__ const Element* of(int own_sequence, int own_head) const {
    return data + own_sequence * sequence + own_head * head;
  }
};

struct Sizes {
  int heads, kv_heads, queries, keys;
  int mask_key_stride;
  float scale;
  int is_causal;
};

// In a fragment of 16 rows by 8 columns, a lane has two neighbours in the row `lane / 4`, and the
// two that lie 8 rows below.
template <typename Element, int kSize>
class Block {
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using Mma = cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, 16>, 32, Element, RowMajor, Element,
                                 ColumnMajor, float, RowMajor, cutlass::arch::OpMultiplyAdd>;
  using Sums = typename Mma::FragmentC;
  using Words = cutlass::Array<unsigned, 4>;

  // The padding of a row spreads the rows of one ldmatrix over the banks.
  static constexpr int kSteps = (kSize + 15) / 16, kPitch = kSteps * 16 + kVector;

 public:
  __device__ explicit Block(const Sizes& sizes) : sizes_(sizes) {
    const unsigned tiles = (sizes.queries + kTile - 1) / kTile, unit = blockIdx.x / tiles;
    first_query_ = blockIdx.x % tiles * kTile;
    sequence_ = unit / sizes.heads;
    head_ = unit % sizes.heads;
#pragma unroll
    for (Sums& sums : results_) sums.clear();
  }

  __device__ __forceinline__ void run(Strided<Element> q, Strided<Element> k, Strided<Element> v,
                                      Strided<float> mask, Element* y) {
    const int kv_head = head_ / (sizes_.heads / sizes_.kv_heads);
    const int end = sizes_.is_causal ? min(sizes_.keys, first_query_ + kTile) : sizes_.keys;
    const auto fetch_keys = [&](int first) {
      const int stage = first / kTile % 2;
      fetch(tile(1 + stage), k.of(sequence_, kv_head), k.row, first, end);
      fetch(tile(3 + stage), v.of(sequence_, kv_head), v.row, first, end);
      cutlass::arch::cp_async_fence();
    };
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
    fetch(tile(0), q.of(sequence_, head_), q.row, first_query_, sizes_.queries);
    fetch_keys(0);
    for (int first = 0; first < end; first += kTile) {
      const bool has_next = first + kTile < end;
      if (has_next) fetch_keys(first + kTile);
      Sums scores[kTile / 8];
      read_mask(scores, mask, first);
      if (has_next) {
        cutlass::arch::cp_async_wait<1>();
      } else {
        cutlass::arch::cp_async_wait<0>();
      }
      __syncthreads();
      if (own_query(0) - lane() / 4 < sizes_.queries) {
        const int stage = first / kTile % 2;
        score(scores, tile(1 + stage), first);
        weigh(scores);
        add_values(scores, tile(3 + stage));
      }
      __syncthreads();
    }
    store(y);
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp_row() { return threadIdx.x / 32 * 16; }
  __device__ int own_query(int half) const {
    return first_query_ + warp_row() + lane() / 4 + half * 8;
  }
  __device__ static int own_column(int fragment, int item) {
    return fragment * 8 + lane() % 4 * 2 + item % 2;
  }

  // The queries, two stages of keys, and two of values.
  __device__ static Element* tile(int number) {
    extern __shared__ __align__(128) char tiles[];
    return reinterpret_cast<Element*>(tiles) + number * kTile * kPitch;
  }

  // Rows from `end` on, and columns beyond the head, become zeros.
  __device__ static void fetch(Element* to, const Element* from, int stride, int first, int end) {
    constexpr int kPieces = kSteps * 2;
#pragma unroll
    for (int turn = 0; turn < kTile * kPieces / kThreads; ++turn) {
      const unsigned piece = turn * kThreads + threadIdx.x;
      const int row = piece / kPieces, column = piece % kPieces * kVector;
      const bool exists = first + row < end && column < kSize;
      cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(
          to + row * kPitch + column, exists ? from + (first + row) * stride + column : from, exists);
    }
  }

  __device__ __forceinline__ void read_mask(Sums* scores, Strided<float> mask, int first) const {
#pragma unroll
    for (int fragment = 0; fragment < kTile / 8; ++fragment) scores[fragment].clear();
    if (!mask.data) return;
#pragma unroll
    for (int item = 0; item < 4; ++item) {
      const int query = min(own_query(item / 2), sizes_.queries - 1);
      const float* row = mask.of(sequence_, head_) + query * mask.row;
#pragma unroll
      for (int fragment = 0; fragment < kTile / 8; ++fragment) {
        const int key = min(first + own_column(fragment, item), sizes_.keys - 1);
        scores[fragment][item] = row[key * sizes_.mask_key_stride];
      }
    }
  }

  // Multiplies by the two fragments that one ldmatrix gave.
  __device__ __forceinline__ static void multiply(Sums* sums, const Words& left,
                                                  const Words& right) {
    const auto& a = reinterpret_cast<const typename Mma::FragmentA&>(left);
    const auto* b = reinterpret_cast<const typename Mma::FragmentB*>(&right);
    Mma()(sums[0], a, b[0], sums[0]);
    Mma()(sums[1], a, b[1], sums[1]);
  }

  // Adds the scaled products to the mask.
  __device__ __forceinline__ void score(Sums* scores, const Element* keys, int first) const {
    Sums products[kTile / 8];
#pragma unroll
    for (Sums& sums : products) sums.clear();
    const Element* own_queries = tile(0) + (warp_row() + lane() % 16) * kPitch + lane() / 16 * 8;
    const Element* own_keys = keys + (lane() % 8 + lane() / 16 * 8) * kPitch + lane() / 8 % 2 * 8;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Words left, right;
      cutlass::arch::ldsm<RowMajor, 4>(left, own_queries + step * 16);
#pragma unroll
      for (int pair = 0; pair < kTile / 16; ++pair) {
        cutlass::arch::ldsm<RowMajor, 4>(right, own_keys + pair * 16 * kPitch + step * 16);
        multiply(products + 2 * pair, left, right);
      }
    }
#pragma unroll
    for (int item = 0; item < 4; ++item) {
      const int seen = sizes_.is_causal ? min(own_query(item / 2) + 1, sizes_.keys) : sizes_.keys;
#pragma unroll
      for (int fragment = 0; fragment < kTile / 8; ++fragment) {
        const float sum = products[fragment][item] * sizes_.scale + scores[fragment][item];
        scores[fragment][item] = own_column(fragment, item) < seen - first ? sum : -INFINITY;
      }
    }
  }

  __device__ __forceinline__ static float exponential(float value) {
    value *= kLog2E;
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return exp2f(value);
#endif
  }

  // Turns scores into weights under each row's peak so far, and rescales what came before.
  __device__ __forceinline__ void weigh(Sums* scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = peaks_[half];
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) peak = fmaxf(peak, scores[i / 2][2 * half + i % 2]);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      const float base = peak == -INFINITY ? 0.0f : peak, factor = exponential(peaks_[half] - base);
      peaks_[half] = peak;
      totals_[half] *= factor;
#pragma unroll
      for (int i = 0; i < kSteps * 4; ++i) results_[i / 2][2 * half + i % 2] *= factor;
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) {
        const float weight = exponential(scores[i / 2][2 * half + i % 2] - base);
        scores[i / 2][2 * half + i % 2] = weight;
        totals_[half] += weight;
      }
    }
  }

  __device__ __forceinline__ static unsigned narrowed(float first, float second) {
    unsigned word;
    if constexpr (std::is_same_v<Element, cutlass::half_t>) {
      const __half2 pair = __floats2half2_rn(first, second);
      memcpy(&word, &pair, sizeof word);
    } else {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
      memcpy(&word, &pair, sizeof word);
    }
    return word;
  }

  __device__ __forceinline__ void add_values(const Sums* weights, const Element* values) {
    const Element* own_values = values + lane() % 16 * kPitch + lane() / 16 * 8;
#pragma unroll
    for (int pair = 0; pair < kTile / 16; ++pair) {
      Words left, right;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const Sums& fragment = weights[2 * pair + word / 2];
        left[word] = narrowed(fragment[word % 2 * 2], fragment[word % 2 * 2 + 1]);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        cutlass::arch::ldsm<ColumnMajor, 4>(right, own_values + pair * 16 * kPitch + step * 16);
        multiply(results_ + 2 * step, left, right);
      }
    }
  }

  // The results pass through the queries' tile, so that a store takes 16 bytes.
  __device__ __forceinline__ void store(Element* y) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals_[half] + __shfl_xor_sync(~0u, totals_[half], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const float factor = total == 0.0f ? 0.0f : 1.0f / total;
      Element* row = tile(0) + (own_query(half) - first_query_) * kPitch;
#pragma unroll
      for (int fragment = 0; fragment < kSize / 8; ++fragment) {
        const Sums& sums = results_[fragment];
        *reinterpret_cast<unsigned*>(row + own_column(fragment, 0)) =
            narrowed(sums[2 * half] * factor, sums[2 * half + 1] * factor);
      }
    }
    __syncthreads();
    constexpr int kPieces = kSize / kVector;
    for (unsigned piece = threadIdx.x; piece < kTile * kPieces; piece += kThreads) {
      const int row = piece / kPieces, column = piece % kPieces * kVector;
      if (first_query_ + row >= sizes_.queries) break;
      const int place = (sequence_ * sizes_.queries + first_query_ + row) * sizes_.heads + head_;
      *reinterpret_cast<uint4*>(y + place * kSize + column) =
          *reinterpret_cast<const uint4*>(tile(0) + row * kPitch + column);
    }
  }

  const Sizes sizes_;
  int sequence_, head_, first_query_;
  Sums results_[kSteps * 2];
  float peaks_[2] = {-INFINITY, -INFINITY}, totals_[2] = {};  // A total is this lane's part.
};

}  // namespace attention
