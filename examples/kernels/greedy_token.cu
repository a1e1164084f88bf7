// Picks each row's likeliest token, and gives its log-probability at a temperature.
// The catalog's knobs and attributes are the macros THREADS, PARTS and DTYPE.
#include "summary.cuh"

// Each block summarises one part of one row. `bias` is null if the caller left it out.
extern "C" __global__ void __launch_bounds__(THREADS)
    summarise_parts(const DTYPE* logits, int64_t row_stride, int64_t column_stride,
                    const float* bias, int vocabulary, float temperature, int banned,
                    Summary* summaries) {
  const DTYPE* row = logits + blockIdx.x * row_stride;
  Summary own = empty_summary();
  for (int64_t i = blockIdx.y * THREADS + threadIdx.x; i < vocabulary; i += PARTS * THREADS) {
    if (i == banned) continue;
    const float score = float(row[i * column_stride]) + (bias ? bias[i] : 0.0f);
    own = join(own, {score, int(i), 1.0f}, temperature);
  }

  __shared__ Summary of_warps[THREADS / 32];
  own = join_warp(own, temperature);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  own = join_warp(threadIdx.x < THREADS / 32 ? of_warps[threadIdx.x] : empty_summary(), temperature);
  if (threadIdx.x == 0) summaries[size_t(blockIdx.x) * PARTS + blockIdx.y] = own;
}

// One warp joins the parts of one row.
extern "C" __global__ void join_parts(const Summary* summaries, float temperature, int* token,
                                      float* log_probability) {
  static_assert(PARTS <= 32);
  const Summary* parts = summaries + size_t(blockIdx.x) * PARTS;
  const Summary whole =
      join_warp(threadIdx.x < PARTS ? parts[threadIdx.x] : empty_summary(), temperature);
  if (threadIdx.x == 0) {
    token[blockIdx.x] = whole.index;
    log_probability[blockIdx.x] = -logf(whole.sum);
  }
}
