/* Precast's C ABI: y[M, N] = x[M, K] @ W[N, K].T + bias, with a low-bit W and an epilogue; a
 * pack's other operators, which are bound and run by name; and whole models.
 *
 * The caller owns all GPU memory but a model's weights. Work runs in the device's primary context,
 * on the stream given, with no synchronisation. Every function is thread-safe, and no exception
 * crosses this boundary.
 *
 * A reset of the device, such as cudaDeviceReset, unloads every kernel. Plans and operators from
 * before it may then only be destroyed; new ones load their kernels again.
 *
 * Argument structs start with their own size, so that later releases can add fields. Zero such a
 * struct, then set `struct_size` to its sizeof. Programs built with an older header keep working:
 * the fields that a shorter struct lacks count as zero.
 */
#ifndef PRECAST_H_
#define PRECAST_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PRECAST_API __attribute__((visibility("default")))

/* Rises when something is added. Nothing is ever removed or changed. */
#define PRECAST_ABI_VERSION 4
PRECAST_API int precast_abi_version(void);

typedef enum precast_status {
  PRECAST_OK = 0,
  PRECAST_INPUT_ERROR = 1,       /* a wrong dtype, shape, device or value */
  PRECAST_UNSUPPORTED_ERROR = 2, /* the pack has no kernel for this GPU or format */
  PRECAST_DRIVER_ERROR = 3,      /* the driver is missing or too old, or it failed */
  PRECAST_PACK_ERROR = 4,        /* a pack or a model is damaged, or from a newer release */
  PRECAST_INTERNAL_ERROR = 5
} precast_status;

typedef enum precast_dtype {
  PRECAST_FLOAT16 = 1,
  PRECAST_BFLOAT16 = 2,
  PRECAST_FLOAT32 = 3,
  PRECAST_INT8 = 4,
  PRECAST_INT32 = 5,
  PRECAST_FLOAT8_E4M3 = 6,
  PRECAST_FLOAT8_E5M2 = 7,
  /* Two's complement, two a byte, the low nibble first. Shapes and strides count bytes. */
  PRECAST_INT4 = 8,
  PRECAST_FLOAT8_E8M0 = 9, /* for scales only */
  /* The matmul takes none of these. */
  PRECAST_UINT8 = 10,
  PRECAST_INT16 = 11,
  PRECAST_INT64 = 12,
  PRECAST_FLOAT64 = 13,
  PRECAST_BOOL = 14,
  PRECAST_UINT16 = 15,
  PRECAST_UINT32 = 16,
  PRECAST_UINT64 = 17
} precast_dtype;

/* The cause and the fix of this thread's last failure. Valid until its next failure. */
PRECAST_API const char* precast_last_error(void);

/* A set of kernels. Opening one needs no driver. */
typedef struct precast_pack precast_pack;

/* `path` is a pack file, or NULL for the pack inside this library. */
PRECAST_API precast_status precast_pack_open(const char* path, precast_pack** pack);
/* Plans and operators that were made from the pack stay valid. */
PRECAST_API void precast_pack_close(precast_pack* pack);

/* The kernels chosen and loaded for one kind of weight on one GPU. It holds no weight, so layers
 * that are described alike can share it. */
typedef struct precast_plan precast_plan;

typedef enum precast_option {
  /* A row's result has the same bits whatever else is in the batch. */
  PRECAST_BATCH_INVARIANT = 1,
  /* A matmul may start up while the kernel before it ends. It has no effect before sm_90. */
  PRECAST_DEPENDENT_LAUNCH = 2
} precast_option;

/* A weight's value is ((level - zero) * scale - offset) * global_scale, where a code picks the
 * level. `dtype` is one of these, with N = 1, 2, 3, 4 or 8:
 *
 *   dtype                               a code, as stored
 *   "intN"                              level + 2**(N - 1)
 *   "uintN"                             the level; integer zero points
 *   "uintNf"                            the level; float zero points, or offsets
 *   "ternary"                           level + 1, in 2 bits
 *   "nf4", "table4"                     a position in `table`, in 4 bits
 *   "fp4_e2m1", "mxfp4", "nvfp4"        the bits of an E2M1 float
 *   "fp8_e4m3", "fp8_e5m2"              the bits of that float
 *   "dense"                             the bits of a 16-bit float of the activation's type
 */
typedef struct precast_weight_desc {
  size_t struct_size;
  const char* dtype;
  int64_t n, k;
  int32_t group_size;   /* 0 for one scale per row */
  int32_t group_offset; /* column c is in group (c + group_offset) / group_size; usually 0 */
  int32_t activation;   /* a precast_dtype: the type in which x is multiplied */
  int32_t device;       /* a CUDA device ordinal */
  uint64_t options;     /* precast_option flags */
  int32_t block_rows;   /* the rows that share a scale; 0 is the same as 1 */
  /* 0, or 128 if x has a scale for each token and each group (c + group_offset) / 128. */
  int32_t activation_group_size;
  int64_t ordered_columns; /* the length of `column_order`, or 0 if there is none */
} precast_weight_desc;

/* Do not call this while a stream is being captured: it loads kernels. */
PRECAST_API precast_status precast_plan_create(const precast_pack* pack,
                                               const precast_weight_desc* desc,
                                               precast_plan** plan);
/* Kernels stay loaded until the process ends, so captured graphs outlive their plan. */
PRECAST_API void precast_plan_destroy(precast_plan* plan);

/* The size of a prepared weight. Its layout is private to the pack: never store one. */
PRECAST_API size_t precast_prepared_bytes(const precast_plan* plan);

/* The portable weight, as contiguous arrays in GPU memory, and where to lay it out. Once the work
 * is done, only `prepared` is needed. Leave NULL what the weight does not have. */
typedef struct precast_prepare_args {
  size_t struct_size;
  const void* codes;  /* N rows of K codes: each a little-endian bit stream, in whole bytes */
  const void* scales; /* [ceil(N / block_rows), groups]; per channel, NULL stands for all 1 */
  const void* zeros;  /* bytes, shaped like scales; for uintN, where NULL stands for all 0 */
  void* prepared;     /* precast_prepared_bytes, aligned to 16 bytes */
  void* stream;       /* a CUstream or cudaStream_t */
  /* A precast_dtype: E8M0 for mxfp4, E4M3 for nvfp4, otherwise float16, bfloat16 or float32. */
  int64_t scale_dtype;
  const float* float_zeros;  /* shaped like scales; uintNf needs either these or offsets */
  const float* offsets;      /* shaped like scales */
  const float* table;        /* [16]; nf4 and table4 need it */
  const float* global_scale; /* one number */
  /* For groups that are not runs of columns, as with act-order: the column of W and x at each
   * position, or -1 for padding. It must name each of the K columns once. Groups then run over
   * the positions, and group_offset is 0. */
  const int32_t* column_order;
} precast_prepare_args;

PRECAST_API precast_status precast_prepare(const precast_plan* plan,
                                           const precast_prepare_args* args);

/* This struct never grows. */
typedef struct precast_tensor {
  void* data;
  const int64_t* shape;
  const int64_t* strides; /* in elements, or NULL for row-major */
  int32_t ndim;
  int32_t dtype; /* a precast_dtype */
} precast_tensor;

/* The function in y = function(x @ W.T + bias + residual) * gate. That is computed in float32, and
 * rounded once. */
typedef enum precast_epilogue {
  PRECAST_NO_FUNCTION = 0,
  PRECAST_RELU = 1,
  PRECAST_GELU = 2, /* with erf */
  PRECAST_GELU_TANH = 3,
  PRECAST_SILU = 4,
  PRECAST_SIGMOID = 5,
  PRECAST_HARDSWISH = 6
} precast_epilogue;

/* x has the activation's type. With an 8- or 4-bit activation it may also be float16 or bfloat16,
 * and the call then quantises it: by `x_scale` if there is one, otherwise by its own range.
 *
 * y is float16, bfloat16 or float32. It may be int32 or int8 (which saturates) if x is of an
 * integer type and has no x_scale, and the weight is per channel, with scales that are all 1.
 *
 * bias has y's type, or x's if that is float16 or bfloat16. It is int32 for an integer y. */
typedef struct precast_matmul_args {
  size_t struct_size;
  const void* prepared;
  const precast_tensor* x;    /* [..., K], with any strides; [..., ceil(K / 2)] for int4 */
  const precast_tensor* bias; /* [N], or NULL */
  const precast_tensor* y;    /* [..., N]; contiguous rows at one stride, overlapping no input */
  void* workspace;            /* aligned to 16 bytes; its contents do not matter */
  size_t workspace_bytes;
  void* stream;
  /* For 8- and 4-bit activations: float32, with one element, or of shape [...], [..., 1] or
   * [..., groups], with its tokens at one stride. It may be NULL, unless x is already quantised
   * and activation_group_size is set. */
  const precast_tensor* x_scale;
  /* This and the two operands below are only for a float y. */
  int64_t epilogue; /* a precast_epilogue */
  /* At most one of these. It has y's shape and type, and contiguous rows at one stride. It may be
   * y itself, but must not overlap y otherwise. */
  const precast_tensor* residual;
  const precast_tensor* gate;
} precast_matmul_args;

/* The workspace that precast_matmul needs, which is 0 if x can be read in place. Only `args->x` has
 * to be set, and its data may be NULL, which stands for an address that is aligned to 16 bytes. */
PRECAST_API precast_status precast_workspace_bytes(const precast_plan* plan,
                                                   const precast_matmul_args* args, size_t* bytes);

PRECAST_API precast_status precast_matmul(const precast_plan* plan,
                                          const precast_matmul_args* args);

/* One of a pack's operators, with its kernels chosen and loaded for some sizes on one GPU.
 * `precast info --json` lists each operator's attributes, sizes, operands and scalars. */
typedef struct precast_operator precast_operator;

/* These two structs never grow. */
typedef struct precast_attribute {
  const char* name;
  const char* value; /* a word such as "bfloat16", or else JSON, such as "true" or "8" */
} precast_attribute;

typedef struct precast_size {
  const char* name;
  int64_t value; /* for a choice, such as an epilogue, the position of its word */
} precast_size;

/* As an operator's device. Its arrays and its workspace are then in host memory, it takes no
 * stream, and a call returns when its work is done. */
#define PRECAST_CPU (-2)

typedef struct precast_operator_desc {
  size_t struct_size;
  const char* name;
  /* Enough of them to tell the operators of this name apart. One that trades accuracy for speed,
   * such as fast_math, is found only if it is given. */
  const precast_attribute* attributes;
  size_t attribute_count;
  /* Every size that has no default. One that varies may be left out, if an input's shape shows it:
   * each call then has its own. */
  const precast_size* sizes;
  size_t size_count;
  int64_t device; /* a CUDA device ordinal, or PRECAST_CPU */
} precast_operator_desc;

/* It loads every kernel that a call may need, so that no call has to. */
PRECAST_API precast_status precast_operator_bind(const precast_pack* pack,
                                                 const precast_operator_desc* desc,
                                                 precast_operator** bound);
PRECAST_API void precast_operator_destroy(precast_operator* bound);

typedef union precast_scalar {
  int64_t integer; /* for an int32 or int64 scalar */
  double real;     /* for a float32 or float64 scalar */
} precast_scalar;

typedef struct precast_operator_args {
  size_t struct_size;
  /* Every operand in the operator's order, outputs too. An optional one may be NULL. */
  const precast_tensor* const* operands;
  size_t operand_count;
  const precast_scalar* scalars; /* every scalar in its order, even one that has a default */
  size_t scalar_count;
  void* workspace; /* aligned to 16 bytes; its contents do not matter */
  size_t workspace_bytes;
  void* stream;
} precast_operator_args;

/* The workspace that precast_operator_run needs for these operands and scalars. Here an output may
 * be NULL, and so may any operand's data, which stands for an address aligned to 256 bytes. */
PRECAST_API precast_status precast_operator_workspace_bytes(const precast_operator* bound,
                                                            const precast_operator_args* args,
                                                            size_t* bytes);

PRECAST_API precast_status precast_operator_run(const precast_operator* bound,
                                                const precast_operator_args* args);

/* A file that `precast-build compile` wrote, with its weights loaded on one device. */
typedef struct precast_model precast_model;

/* `device` is a CUDA device ordinal, or PRECAST_CPU. It checks all that it reads, and waits until
 * the weights are there, so do not call it while a stream is being captured. */
PRECAST_API precast_status precast_model_open(const char* path, int64_t device,
                                              precast_model** model);
/* This frees the weights, which any graph that captured a run still reads. */
PRECAST_API void precast_model_close(precast_model* model);

/* These two structs never grow. */
typedef struct precast_model_dimension {
  const char* name;
  int64_t least, most;
} precast_model_dimension;

typedef struct precast_model_array {
  const char* name;
  const int64_t* shape;    /* with -1 for a size that depends on the dimensions */
  const char* const* axes; /* each size in postfix, such as "224", "batch" or "batch 2 *" */
  int32_t ndim;            /* at most 32 */
  int32_t dtype;           /* a precast_dtype */
} precast_model_array;

typedef struct precast_model_info {
  const precast_model_array* inputs;
  size_t input_count;
  const precast_model_array* outputs;
  size_t output_count;
  const precast_model_dimension* dimensions; /* the sizes that each run's inputs choose */
  size_t dimension_count;
  size_t weight_bytes; /* of the device's memory */
} precast_model_info;

/* The result lasts as long as the model. */
PRECAST_API const precast_model_info* precast_model_describe(const precast_model* model);

/* Every array is contiguous, aligned to 16 bytes, and in the memory of the model's device. */
typedef struct precast_model_args {
  size_t struct_size;
  const precast_tensor* inputs;
  size_t input_count;
  const precast_tensor* outputs;
  size_t output_count;
  void* workspace; /* its contents do not matter. Runs at the same time each need their own */
  size_t workspace_bytes;
  void* stream; /* NULL on the CPU, where a run returns when its work is done */
} precast_model_args;

/* These two read only the inputs' types and shapes. `shape` has room for that output's axes. */
PRECAST_API precast_status precast_model_output_shape(const precast_model* model,
                                                      const precast_model_args* args, size_t output,
                                                      int64_t* shape);
PRECAST_API precast_status precast_model_workspace_bytes(const precast_model* model,
                                                         const precast_model_args* args,
                                                         size_t* bytes);

/* It waits for any checks of the inputs' values, such as that ids lie within their table. In a
 * captured graph, a check that fails is a device-side assertion. */
PRECAST_API precast_status precast_model_run(const precast_model* model,
                                             const precast_model_args* args);

#ifdef __cplusplus
}
#endif

#endif /* PRECAST_H_ */
