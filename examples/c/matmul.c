/* Prepares an int4 weight, multiplies by it, and prints y. No Python is in the process. */
#include "common.h"

enum { M = 2, N = 8, K = 250, GROUP_SIZE = 128, GROUPS = (K + GROUP_SIZE - 1) / GROUP_SIZE };

int main(void) {
  /* An int4 code is stored as its value + 8, two a byte, the low nibble first. */
  uint8_t codes[N][K / 2] = {{0}};
  float scales[N][GROUPS], y[M][N];
  uint16_t x[M][K];
  for (int n = 0; n < N; ++n) {
    for (int k = 0; k < K; ++k) codes[n][k / 2] |= (uint8_t)((n + k * k / 7) % 16 << k % 2 * 4);
    for (int group = 0; group < GROUPS; ++group) scales[n][group] = (float)(n + group + 1) / 16;
  }
  for (int m = 0; m < M; ++m) {
    for (int k = 0; k < K; ++k) x[m][k] = to_bfloat16((float)((m + 3 * k) % 11 - 5));
  }

  const CUstream stream = start_gpu();

  /* Once for each kind of layer: choose and load the kernels. */
  precast_pack* pack;
  precast_plan* plan;
  const precast_weight_desc desc = {.struct_size = sizeof desc,
                                    .dtype = "int4",
                                    .n = N,
                                    .k = K,
                                    .group_size = GROUP_SIZE,
                                    .activation = PRECAST_BFLOAT16,
                                    .device = 0};
  check(precast_pack_open(NULL, &pack));
  check(precast_plan_create(pack, &desc, &plan));
  precast_pack_close(pack);

  /* Once for each weight: lay it out. */
  const precast_prepare_args weight = {.struct_size = sizeof weight,
                                       .codes = upload(codes, sizeof codes, stream),
                                       .scales = upload(scales, sizeof scales, stream),
                                       .scale_dtype = PRECAST_FLOAT32,
                                       .prepared = allocate(precast_prepared_bytes(plan)),
                                       .stream = stream};
  check(precast_prepare(plan, &weight));

  /* For each batch. Rows of 250 columns are not aligned to 16 bytes, so they need a workspace. */
  const int64_t x_shape[] = {M, K}, y_shape[] = {M, N};
  const precast_tensor input = {upload(x, sizeof x, stream), x_shape, NULL, 2, PRECAST_BFLOAT16};
  const precast_tensor output = {allocate(sizeof y), y_shape, NULL, 2, PRECAST_FLOAT32};
  precast_matmul_args call = {.struct_size = sizeof call,
                              .prepared = weight.prepared,
                              .x = &input,
                              .y = &output,
                              .stream = stream};
  check(precast_workspace_bytes(plan, &call, &call.workspace_bytes));
  call.workspace = allocate(call.workspace_bytes);
  check(precast_matmul(plan, &call));

  check_cuda(cuMemcpyDtoHAsync(y, (CUdeviceptr)output.data, sizeof y, stream));
  check_cuda(cuStreamSynchronize(stream));
  for (int m = 0; m < M; ++m) {
    for (int n = 0; n < N; ++n) printf("%.4f%c", y[m][n], n + 1 < N ? ' ' : '\n');
  }

  const void* buffers[] = {weight.codes, weight.scales, weight.prepared,
                           input.data,   output.data,   call.workspace};
  for (size_t i = 0; i < sizeof buffers / sizeof *buffers; ++i) {
    if (buffers[i]) check_cuda(cuMemFree((CUdeviceptr)buffers[i]));
  }
  check_cuda(cuStreamDestroy(stream));
  precast_plan_destroy(plan);
  return 0;
}
