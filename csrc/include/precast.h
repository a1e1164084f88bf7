/* Precast's C ABI: y[M, N] = x[M, K] @ W[N, K].T + bias, with a low-bit W.
 *
 * The caller owns all GPU memory. Work runs in the device's primary context, on the stream given,
 * with no synchronisation. Every function is thread-safe, and no exception crosses this boundary.
 *
 * Argument structs start with their own size, so that later releases can add fields. Zero such a
 * struct, then set `struct_size` to its sizeof.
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
#define PRECAST_ABI_VERSION 1
PRECAST_API int precast_abi_version(void);

typedef enum precast_status {
  PRECAST_OK = 0,
  PRECAST_INPUT_ERROR = 1,       /* a wrong dtype, shape, device or value */
  PRECAST_UNSUPPORTED_ERROR = 2, /* the pack has no kernel for this GPU or format */
  PRECAST_DRIVER_ERROR = 3,      /* the driver is missing or too old, or it failed */
  PRECAST_PACK_ERROR = 4,        /* the pack is damaged, or from a newer release */
  PRECAST_INTERNAL_ERROR = 5
} precast_status;

typedef enum precast_dtype {
  PRECAST_FLOAT16 = 1,
  PRECAST_BFLOAT16 = 2,
  PRECAST_FLOAT32 = 3
} precast_dtype;

/* The cause and the fix of this thread's last failure. Valid until its next failure. */
PRECAST_API const char* precast_last_error(void);

/* A set of kernels. Opening one needs no driver. */
typedef struct precast_pack precast_pack;

/* `path` is a pack file, or NULL for the pack inside this library. */
PRECAST_API precast_status precast_pack_open(const char* path, precast_pack** pack);
/* Plans that were made from the pack stay valid. */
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

typedef struct precast_weight_desc {
  size_t struct_size;
  const char* dtype; /* "int4", or "uint4" with zero points */
  int64_t n, k;
  int32_t group_size;   /* 0 for one scale per row */
  int32_t group_offset; /* column c is in group (c + group_offset) / group_size; usually 0 */
  int32_t activation;   /* a precast_dtype: the type of x, bias and y */
  int32_t device;       /* a CUDA device ordinal */
  uint64_t options;     /* precast_option flags */
} precast_weight_desc;

/* Do not call this while a stream is being captured: it loads kernels. */
PRECAST_API precast_status precast_plan_create(const precast_pack* pack,
                                               const precast_weight_desc* desc,
                                               precast_plan** plan);
/* Kernels stay loaded until the process ends, so captured graphs outlive their plan. */
PRECAST_API void precast_plan_destroy(precast_plan* plan);

/* The size of a prepared weight. Its layout is private to the pack: never store one. */
PRECAST_API size_t precast_prepared_bytes(const precast_plan* plan);

/* The portable weight, as contiguous arrays in GPU memory, and where to lay it out. */
typedef struct precast_prepare_args {
  size_t struct_size;
  const void* codes;   /* [N, ceil(K / 2)] bytes; low nibble first; int4 is stored as code + 8 */
  const void* scales;  /* [N, groups] */
  const void* zeros;   /* [N, groups] bytes, or NULL for int4 */
  void* prepared;      /* precast_prepared_bytes, aligned to 16 bytes */
  void* stream;        /* a CUstream or cudaStream_t */
  int64_t scale_dtype; /* a precast_dtype */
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

typedef struct precast_matmul_args {
  size_t struct_size;
  const void* prepared;
  const precast_tensor* x;    /* [..., K], with any strides */
  const precast_tensor* bias; /* [N], or NULL */
  const precast_tensor* y;    /* [..., N]; contiguous rows at one stride, overlapping no input */
  void* workspace;            /* aligned to 16 bytes; its contents do not matter */
  size_t workspace_bytes;
  void* stream;
} precast_matmul_args;

/* The workspace that precast_matmul needs. It is usually 0. Only `args->x` has to be set, and its
 * data may be NULL, which stands for an address that is aligned to 16 bytes. */
PRECAST_API precast_status precast_workspace_bytes(const precast_plan* plan,
                                                   const precast_matmul_args* args, size_t* bytes);

PRECAST_API precast_status precast_matmul(const precast_plan* plan,
                                          const precast_matmul_args* args);

#ifdef __cplusplus
}
#endif

#endif /* PRECAST_H_ */
