/* Runs the three kernels of the pack file that it is given, and checks their results.
 * The inputs are chosen so that every right result is plain to see. No Python is in the process. */
#include <cuda.h>
#include <math.h>
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { ROWS = 2, WIDTH = 4096, HEADS = 32, HEAD_SIZE = 128, CONTEXT = 8192, VOCABULARY = 1000 };
enum { HALF_ONE = 0x3c00, HALF_TWO = 0x4000, HALF_SIGN = 0x8000 }; /* the bits of float16 values */

static CUstream stream;

static void require(int holds, const char* library, const char* message) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", library, message);
  exit(2);
}

static void check(precast_status status) {
  require(status == PRECAST_OK, "Precast", precast_last_error());
}

static void check_cuda(CUresult result) {
  const char* name = "an unknown error";
  if (result != CUDA_SUCCESS) cuGetErrorName(result, &name);
  require(result == CUDA_SUCCESS, "CUDA", name);
}

/* A copy of `data` on the GPU, or without data an array to write. It lasts until the exit. */
static void* on_gpu(const void* data, size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes) check_cuda(cuMemAlloc(&address, bytes));
  if (data) check_cuda(cuMemcpyHtoDAsync(address, data, bytes, stream));
  return (void*)address;
}

static void download(void* data, const precast_tensor* tensor, size_t bytes) {
  check_cuda(cuMemcpyDtoHAsync(data, (CUdeviceptr)tensor->data, bytes, stream));
  check_cuda(cuStreamSynchronize(stream));
}

/* A real program binds once, and keeps the operator and its workspace for all its calls. */
static void run(const precast_pack* pack, const char* name, const precast_size* sizes,
                size_t size_count, precast_operator_args call) {
  const precast_attribute dtype = {"dtype", "float16"};
  const precast_operator_desc desc = {.struct_size = sizeof desc,
                                      .name = name,
                                      .attributes = &dtype,
                                      .attribute_count = 1,
                                      .sizes = sizes,
                                      .size_count = size_count,
                                      .device = 0};
  precast_operator* bound;
  check(precast_operator_bind(pack, &desc, &bound));
  call.struct_size = sizeof call;
  call.stream = stream;
  check(precast_operator_workspace_bytes(bound, &call, &call.workspace_bytes));
  call.workspace = on_gpu(NULL, call.workspace_bytes);
  check(precast_operator_run(bound, &call));
  check_cuda(cuStreamSynchronize(stream));
  precast_operator_destroy(bound);
}

/* Every element is 2 or -2, so normalising halves it. */
static int rms_norm_is_right(const precast_pack* pack) {
  static uint16_t x[ROWS * WIDTH], weight[WIDTH], y[ROWS * WIDTH];
  for (int i = 0; i < ROWS * WIDTH; ++i) x[i] = i % 3 ? HALF_TWO : HALF_TWO | HALF_SIGN;
  for (int i = 0; i < WIDTH; ++i) weight[i] = HALF_ONE;

  const int64_t shape[] = {ROWS, WIDTH};
  const precast_tensor tensors[] = {
      {on_gpu(x, sizeof x), shape, NULL, 2, PRECAST_FLOAT16},
      {on_gpu(weight, sizeof weight), shape + 1, NULL, 1, PRECAST_FLOAT16},
      {on_gpu(NULL, sizeof y), shape, NULL, 2, PRECAST_FLOAT16}};
  const precast_tensor* operands[] = {&tensors[0], &tensors[1], &tensors[2]};
  const precast_scalar eps = {.real = 1e-6};
  const precast_size sizes[] = {{"width", WIDTH}}; /* `rows` is dynamic, so each call has its own */
  run(pack, "rms_norm", sizes, COUNT(sizes),
      (precast_operator_args){.operands = operands,
                              .operand_count = COUNT(operands),
                              .scalars = &eps,
                              .scalar_count = 1});

  download(y, &tensors[2], sizeof y);
  for (int i = 0; i < ROWS * WIDTH; ++i) {
    if (y[i] != (i % 3 ? HALF_ONE : HALF_ONE | HALF_SIGN)) return 0;
  }
  return 1;
}

/* Both tokens are at a position that makes a quarter turn, which takes (1, 2) to (-2, 1). */
static int rotate_is_right(const precast_pack* pack) {
  enum { HALF = HEAD_SIZE / 2, ELEMENTS = ROWS * HEADS * HEAD_SIZE };
  static uint16_t query[ELEMENTS];
  static float cos_sin[CONTEXT][HEAD_SIZE];
  const int32_t positions[ROWS] = {7, CONTEXT - 1};
  for (int i = 0; i < ELEMENTS; ++i) query[i] = i % HEAD_SIZE < HALF ? HALF_ONE : HALF_TWO;
  for (int i = 0; i < ROWS * HALF; ++i) cos_sin[positions[i / HALF]][HALF + i % HALF] = 1;

  const int64_t shape[] = {ROWS, HEADS, HEAD_SIZE}, table_shape[] = {CONTEXT, HEAD_SIZE};
  const precast_tensor tensors[] = {
      {on_gpu(query, sizeof query), shape, NULL, 3, PRECAST_FLOAT16},
      {on_gpu(positions, sizeof positions), shape, NULL, 1, PRECAST_INT32},
      {on_gpu(cos_sin, sizeof cos_sin), table_shape, NULL, 2, PRECAST_FLOAT32}};
  const precast_tensor* operands[] = {&tensors[0], &tensors[1], &tensors[2]};
  const precast_size sizes[] = {{"heads", HEADS}, {"head_size", HEAD_SIZE}, {"context", CONTEXT}};
  run(pack, "rotate", sizes, COUNT(sizes),
      (precast_operator_args){.operands = operands, .operand_count = COUNT(operands)});

  download(query, &tensors[0], sizeof query);
  for (int i = 0; i < ELEMENTS; ++i) {
    if (query[i] != (i % HEAD_SIZE < HALF ? HALF_TWO | HALF_SIGN : HALF_ONE)) return 0;
  }
  return 1;
}

/* Each row has a 2 at the banned token, a 1 at its own token, and 0 at the 998 others. */
static int greedy_token_is_right(const precast_pack* pack) {
  enum { BANNED = 5, FIRST_TOKEN = 700 };
  static uint16_t logits[ROWS][VOCABULARY];
  int32_t token[ROWS];
  float log_probability[ROWS];
  for (int row = 0; row < ROWS; ++row) {
    logits[row][BANNED] = HALF_TWO;
    logits[row][FIRST_TOKEN + row] = HALF_ONE;
  }

  const int64_t shape[] = {ROWS, VOCABULARY};
  const precast_tensor tensors[] = {
      {on_gpu(logits, sizeof logits), shape, NULL, 2, PRECAST_FLOAT16},
      {on_gpu(NULL, sizeof token), shape, NULL, 1, PRECAST_INT32},
      {on_gpu(NULL, sizeof log_probability), shape, NULL, 1, PRECAST_FLOAT32}};
  const precast_tensor* operands[] = {&tensors[0], NULL /* no bias */, &tensors[1], &tensors[2]};
  const precast_scalar scalars[] = {{.real = 1.0}, {.integer = BANNED}};
  const precast_size sizes[] = {{"vocabulary", VOCABULARY}};
  run(pack, "greedy_token", sizes, COUNT(sizes),
      (precast_operator_args){.operands = operands,
                              .operand_count = COUNT(operands),
                              .scalars = scalars,
                              .scalar_count = COUNT(scalars)});

  download(token, &tensors[1], sizeof token);
  download(log_probability, &tensors[2], sizeof log_probability);
  const double right = 1 - log(exp(1) + VOCABULARY - 2);
  for (int row = 0; row < ROWS; ++row) {
    if (token[row] != FIRST_TOKEN + row || !(fabs(log_probability[row] - right) < 1e-4)) return 0;
  }
  return 1;
}

static int report(const char* name, int is_right) {
  printf("%s: %s\n", name, is_right ? "right" : "wrong");
  return is_right;
}

int main(int count, char** arguments) {
  require(count == 2, "usage", "call_from_c PACK, with a pack's path from `precast info`");

  CUdevice device;
  CUcontext context;
  check_cuda(cuInit(0));
  check_cuda(cuDeviceGet(&device, 0));
  check_cuda(cuDevicePrimaryCtxRetain(&context, device));
  check_cuda(cuCtxSetCurrent(context));
  check_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  precast_pack* pack;
  check(precast_pack_open(arguments[1], &pack));
  int all_are_right = report("rms_norm", rms_norm_is_right(pack));
  all_are_right &= report("rotate", rotate_is_right(pack));
  all_are_right &= report("greedy_token", greedy_token_is_right(pack));
  precast_pack_close(pack);
  return all_are_right ? 0 : 1;
}
