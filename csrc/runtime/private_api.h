// What the Python package needs beyond precast.h. None of this is stable, and it is not shipped.
#pragma once

#include "precast.h"

extern "C" {

// The generator's JSON account of the pack.
PRECAST_API const char* precast_private_description(const precast_pack* pack);

// Tells one build of a pack from another.
PRECAST_API uint32_t precast_private_checksum(const precast_pack* pack);

// Checks every cubin's checksum; otherwise each is checked when it is loaded.
PRECAST_API precast_status precast_private_verify(const precast_pack* pack);

// Opens the driver. `version` is CUDA's: 1000 * major + 10 * minor.
PRECAST_API precast_status precast_private_driver(int* version, int* device_count);

// Makes a failed call of the driver this thread's last error, with its remedy.
PRECAST_API precast_status precast_private_driver_failure(int result, const char* doing);

struct precast_private_device {
  char name[256];
  int capability, processors, l2_bytes;
};

PRECAST_API precast_status precast_private_describe_device(int ordinal,
                                                           precast_private_device* device);

struct precast_private_resolution {
  const char* architecture;
  int64_t group_size, block_rows;  // of the format that serves the weight
};

// What a plan for this weight would use. It loads nothing.
PRECAST_API precast_status precast_private_resolve(const precast_pack* pack,
                                                   const precast_weight_desc* desc,
                                                   precast_private_resolution* resolution);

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

// Works out a postfix expression whose variables have been replaced by numbers.
PRECAST_API precast_status precast_private_evaluate(const char* postfix, int64_t* value);

// `constant`, plus the call's address of that index unless it is negative.
struct precast_private_value {
  int64_t address, constant;
};

struct precast_private_launch {
  size_t kernel;                        // a row of the pack's table
  const precast_private_value* values;  // value0, value1, ...
  size_t value_count;
  bool dependent;  // it waits for the kernel before it ahead of any access, and so may start early
};

struct precast_private_sequence_desc {
  int device;
  size_t address_count;
  const precast_private_launch* launches;
  size_t launch_count;
};

// The launches of a routine for one case. Making one loads its kernels, even during a capture.
struct precast_private_sequence;

PRECAST_API precast_status precast_private_sequence_create(
    const precast_pack* pack, const precast_private_sequence_desc* desc,
    precast_private_sequence** sequence);

PRECAST_API void precast_private_sequence_destroy(precast_private_sequence* sequence);

PRECAST_API precast_status precast_private_sequence_run(const precast_private_sequence* sequence,
                                                        const int64_t* addresses, size_t count,
                                                        void* stream);
}
