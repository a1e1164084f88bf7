// What a softmax needs to know about some scores. Two summaries join into that of all their scores.
#pragma once

#include <climits>
#include <cmath>

struct alignas(16) Summary {
  float best;
  int index;  // of the first score that is the best
  float sum;  // of exp((score - best) / temperature)
};

__device__ inline Summary empty_summary() { return {-INFINITY, INT_MAX, 0.0f}; }

__device__ inline Summary join(Summary a, Summary b, float temperature) {
  const bool a_wins = a.best > b.best || (a.best == b.best && a.index < b.index);
  Summary winner = a_wins ? a : b;
  const Summary loser = a_wins ? b : a;
  if (loser.best != -INFINITY) {
    winner.sum += loser.sum * expf((loser.best - winner.best) / temperature);
  }
  return winner;
}

// The warp's first thread gets the summary of all its threads.
__device__ inline Summary join_warp(Summary own, float temperature) {
  constexpr unsigned kWholeWarp = 0xffffffff;
  for (int distance = 16; distance > 0; distance /= 2) {
    const Summary other = {__shfl_down_sync(kWholeWarp, own.best, distance),
                           __shfl_down_sync(kWholeWarp, own.index, distance),
                           __shfl_down_sync(kWholeWarp, own.sum, distance)};
    own = join(own, other, temperature);
  }
  return own;
}
