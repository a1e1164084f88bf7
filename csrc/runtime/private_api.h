// What the Python package needs beyond precast.h. None of this is stable, and it is not shipped.
#pragma once

#include "precast.h"

extern "C" {

// Packs.

struct precast_private_contents {
  uint32_t format_version;
  uint32_t checksum;        // which tells one build of a pack from another
  const char* description;  // the builder's JSON account of it
  const char* operator_table;
  size_t operator_table_bytes;
};

PRECAST_API precast_private_contents precast_private_read(const precast_pack* pack);

// Checks every cubin's checksum; otherwise each is checked when it is loaded.
PRECAST_API precast_status precast_private_verify(const precast_pack* pack);

// Gives a pack of format 1 the table that its routines migrate to. No other thread may be using it.
PRECAST_API precast_status precast_private_add_operators(precast_pack* pack, const char* table,
                                                         size_t bytes);

// Devices. Each of these opens the driver.

// `version` is CUDA's: 1000 * major + 10 * minor.
PRECAST_API precast_status precast_private_driver(int* version, int* device_count);

// The GPU of this thread's context, or 0 if it has none.
PRECAST_API precast_status precast_private_current_ordinal(int* ordinal);

struct precast_private_facts {
  char name[256];
  int capability, processors, l2_bytes;
};

// These two take none of the device's memory.
PRECAST_API precast_status precast_private_describe(int ordinal, precast_private_facts* facts);
PRECAST_API precast_status precast_private_uuid(int ordinal, char uuid[16]);

// It is never freed. core/device.h explains the functions that take one.
struct precast_private_device;

PRECAST_API precast_status precast_private_open_device(int ordinal,
                                                       const precast_private_device** device);
PRECAST_API precast_status precast_private_allocate(const precast_private_device* device,
                                                    size_t bytes, int64_t* address);
PRECAST_API precast_status precast_private_free(const precast_private_device* device,
                                                int64_t address);
PRECAST_API precast_status precast_private_free_bytes(const precast_private_device* device,
                                                      size_t* bytes);
PRECAST_API precast_status precast_private_allocate_pinned(const precast_private_device* device,
                                                           size_t bytes, int64_t* address);
PRECAST_API precast_status precast_private_free_pinned(const precast_private_device* device,
                                                       int64_t address);

enum precast_private_direction { PRECAST_UPLOAD, PRECAST_DOWNLOAD, PRECAST_WITHIN };

PRECAST_API precast_status precast_private_copy(const precast_private_device* device, int64_t to,
                                                int64_t from, size_t bytes,
                                                precast_private_direction direction, void* stream);
PRECAST_API precast_status precast_private_fill(const precast_private_device* device, int64_t to,
                                                uint8_t byte, size_t bytes, void* stream);
PRECAST_API precast_status precast_private_create_stream(const precast_private_device* device,
                                                         void** stream);
PRECAST_API precast_status precast_private_synchronize(const precast_private_device* device,
                                                       void* stream);

struct precast_private_event;

PRECAST_API precast_status precast_private_create_event(const precast_private_device* device,
                                                        precast_private_event** event);
PRECAST_API precast_status precast_private_record(const precast_private_event* event, void* stream);
PRECAST_API precast_status precast_private_wait(const precast_private_event* event);
PRECAST_API void precast_private_destroy_event(precast_private_event* event);

struct precast_private_graph;

// Captures what `launch(context)` puts on the stream. That returns false if it has failed.
PRECAST_API precast_status precast_private_capture(const precast_private_device* device,
                                                   void* stream, bool (*launch)(void*),
                                                   void* context, precast_private_graph** graph);
PRECAST_API precast_status precast_private_replay(const precast_private_graph* graph);
PRECAST_API precast_status precast_private_time(const precast_private_graph* graph,
                                                double* microseconds);
PRECAST_API void precast_private_destroy_graph(precast_private_graph* graph);

// The matmul.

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

// One of a plan's schedules and splits, at one M.
struct precast_private_option {
  int64_t m;
  const char* schedule;
  int64_t split;
};

// What `precast tune` has found on this GPU with this pack.
struct precast_private_tuning {
  const precast_private_option* winners;  // These go before the pack's records.
  size_t winner_count;
  const char* const* failed;  // the schedules that must not be chosen
  size_t failed_count;
};

PRECAST_API precast_status precast_private_plan_tuned(const precast_pack* pack,
                                                      const precast_weight_desc* desc,
                                                      const precast_private_tuning* tuning,
                                                      precast_plan** plan);

// The plan chooses among this many options.
PRECAST_API size_t precast_private_option_count(const precast_plan* plan);

// The option of this number, and the time that the model expects of it.
PRECAST_API precast_status precast_private_estimate(const precast_plan* plan, size_t number,
                                                    int64_t m, precast_private_option* option,
                                                    double* nanoseconds);

struct precast_private_comparison {
  int64_t y, m, bounds, m_period, n_period, report;
};

// Runs the pack's `compare` kernel on a contiguous output.
PRECAST_API precast_status precast_private_compare(const precast_plan* plan,
                                                   const precast_private_comparison* comparison,
                                                   void* stream);

// Other operators.

// A variant that won on this GPU with this pack.
struct precast_private_winner {
  const int64_t* sizes;  // a value for each of the signature's
  size_t variant;
};

// core/binding.h explains the options.
struct precast_private_binding {
  size_t row;      // of the table of operators, in place of the desc's name and attributes
  int64_t pinned;  // or -1
  bool offers_prepared, is_flat;
  const precast_private_winner* winners = nullptr;
  size_t winner_count = 0;
  const size_t* failed = nullptr;  // variants
  size_t failed_count = 0;
};

PRECAST_API precast_status precast_private_bind(const precast_pack* pack,
                                                const precast_operator_desc* desc,
                                                const precast_private_binding* how,
                                                precast_operator** bound);

enum { PRECAST_MOST_OPERANDS = 32, PRECAST_MOST_SCALARS = 32, PRECAST_MOST_AXES = 8 };

struct precast_private_decision {
  bool is_empty;  // Such a call launches nothing, and the next three fields are then unset.
  size_t variant;
  const char* origin;
  int64_t record;  // among the row's records and then the binding's winners, or -1
  size_t workspace_bytes;
  struct {
    int32_t dtype, ndim;
    int64_t shape[PRECAST_MOST_AXES];
  } outputs[PRECAST_MOST_OPERANDS];  // at their places among the operands
};

// What a call would run. `args` may be null if the binding gave every size: no output is then set.
PRECAST_API precast_status precast_private_decide(const precast_operator* bound,
                                                  const precast_operator_args* args,
                                                  precast_private_decision* decision);

// Models. A *port* is an input, an output, or an array between two stages. They all follow the
// `inputs` of precast_model_info, in that order.

// It takes a model with stages too. On the CPU it uses no instruction set beyond `cpu_capability`.
PRECAST_API precast_status precast_private_open_model(const char* path, int64_t device,
                                                      int cpu_capability, precast_model** model);

struct precast_private_outline {
  const char* returns;
  size_t port_count, stage_count;
};

PRECAST_API precast_private_outline precast_private_outline_model(const precast_model* model);

struct precast_private_stage {
  int device;
  const size_t* reads;  // ports
  size_t read_count;
  const size_t* writes;
  size_t write_count;
};

PRECAST_API precast_private_stage precast_private_describe_stage(const precast_model* model,
                                                                 size_t stage);

// Checks the inputs' types and shapes, and gives each dimension's value and each stage's workspace.
PRECAST_API precast_status precast_private_size_model(const precast_model* model,
                                                      const precast_tensor* inputs,
                                                      size_t input_count, int64_t* dimensions,
                                                      size_t* workspace_bytes);

// `ports` has every port's address. Those of the stage are on its device, and are trusted.
PRECAST_API precast_status precast_private_run_stage(const precast_model* model, size_t stage,
                                                     const int64_t* dimensions,
                                                     const int64_t* ports, void* workspace,
                                                     size_t workspace_bytes, void* stream);

// The CPU. These open no driver.

struct precast_private_processor {
  int capability, oldest_capability, threads;
  const char* name;
};

PRECAST_API precast_private_processor precast_private_describe_cpu();

// It allocates the workspace itself. targets/cpu/target.h explains the stream.
PRECAST_API precast_status precast_private_run_on_cpu(const precast_operator* bound,
                                                      const precast_operator_args* args);
}
