// What the Python package needs beyond precast.h. None of this is stable, and it is not shipped.
#pragma once

#include "precast.h"

extern "C" {

// The generator's JSON account of the pack.
PRECAST_API const char* precast_private_description(const precast_pack* pack);

// Checks every cubin's checksum; otherwise each is checked when it is loaded.
PRECAST_API precast_status precast_private_verify(const precast_pack* pack);

struct precast_private_choice {
  const char* kernel;
  const char* schedule;
  const char* architecture;
  const char* origin;
  const char* tuned_gpu;  // empty when modelled
  int64_t tuned_m;
  int64_t split;
};

PRECAST_API precast_status precast_private_explain(const precast_plan* plan, int64_t m,
                                                   precast_private_choice* choice);

// A plan that runs one schedule at every M, for measuring and testing it.
PRECAST_API precast_status precast_private_plan_pinned(const precast_pack* pack,
                                                       const precast_weight_desc* desc,
                                                       const char* schedule, int64_t split,
                                                       precast_plan** plan);

struct precast_private_comparison {
  int64_t y, m, bounds, m_period, n_period, report;
};

// Runs the pack's `compare` kernel on a contiguous output.
PRECAST_API precast_status precast_private_compare(const precast_plan* plan,
                                                   const precast_private_comparison* comparison,
                                                   void* stream);
}
