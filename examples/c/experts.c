/* Prepares a layer of int4 experts, runs it, and prints y beside what the host works out.
 * Its argument is a pack file, if the kernels are not the library's own. */
#include <math.h>

#include "common.h"

enum { EXPERTS = 4, HIDDEN = 48, INNER = 24, TOKENS = 3, TOP_K = 2, SILU = 1 };
enum { FIRST_DOWN = 2 * EXPERTS }; /* Matrices are numbered: gate, up, gate, up, ..., then down. */

static const float SCALE = 1.0f / 16;
static const int32_t IDS[TOKENS][TOP_K] = {{0, 3}, {2, 1}, {3, -1}}; /* -1 adds nothing */
static const float WEIGHTS[TOKENS][TOP_K] = {{0.75f, 0.25f}, {0.5f, 0.5f}, {1.0f, 1.0f}};

/* Made-up values in place of a model's. */
static int level_at(int matrix, int n, int k) { return (5 * matrix + n * (k + 3) + k * k) % 15 - 7; }
static float x_at(int token, int k) { return (float)((token + 3 * k) % 5 - 2); }

/* Lays out `count` matrices [n, k] at one stride, and writes the operand's shape. */
static void* prepare_stack(const precast_pack* pack, int first, int count, int n, int k,
                           CUstream stream, int64_t shape[2]) {
  /* Exactly the operator's format. Rows this short have a single group. */
  const precast_weight_desc desc = {.struct_size = sizeof desc,
                                    .dtype = "int4",
                                    .n = n,
                                    .k = k,
                                    .group_size = 128,
                                    .activation = PRECAST_BFLOAT16};
  precast_plan* plan;
  check(precast_plan_create(pack, &desc, &plan));
  const size_t stride = (precast_prepared_bytes(plan) + 255) / 256 * 256;
  char* stack = allocate(count * stride);

  for (int matrix = 0; matrix < count; ++matrix) {
    uint8_t codes[HIDDEN * INNER / 2] = {0};
    float scales[HIDDEN];
    for (int i = 0; i < n * k; ++i) {
      codes[i / 2] |= (uint8_t)((level_at(first + matrix, i / k, i % k) + 8) << i % 2 * 4);
    }
    for (int row = 0; row < n; ++row) scales[row] = SCALE;
    const precast_prepare_args weight = {.struct_size = sizeof weight,
                                         .codes = upload(codes, sizeof codes, stream),
                                         .scales = upload(scales, n * sizeof *scales, stream),
                                         .scale_dtype = PRECAST_FLOAT32,
                                         .prepared = stack + matrix * stride,
                                         .stream = stream};
    check(precast_prepare(plan, &weight));
  }
  precast_plan_destroy(plan);
  shape[0] = count;
  shape[1] = (int64_t)stride;
  return stack;
}

/* GPU memory lasts until the exit. A real program frees each matrix's codes once it is laid out. */
static void run_on_gpu(const precast_pack* pack, uint16_t y[TOKENS][HIDDEN]) {
  const CUstream stream = start_gpu();

  /* Once for each kind of layer. `tokens` is left out, so that each call has its own. */
  const precast_attribute format = {"format", "int4_g128_bfloat16"};
  const precast_size sizes[] = {
      {"experts", EXPERTS}, {"top_k", TOP_K}, {"hidden", HIDDEN}, {"inner", INNER}};
  const precast_operator_desc desc = {.struct_size = sizeof desc,
                                      .name = "moe",
                                      .attributes = &format,
                                      .attribute_count = 1,
                                      .sizes = sizes,
                                      .size_count = COUNT(sizes)};
  precast_operator* moe;
  check(precast_operator_bind(pack, &desc, &moe));

  /* Once for each layer. */
  int64_t first_shape[2], second_shape[2];
  void* first = prepare_stack(pack, 0, 2 * EXPERTS, INNER, HIDDEN, stream, first_shape);
  void* second = prepare_stack(pack, FIRST_DOWN, EXPERTS, HIDDEN, INNER, stream, second_shape);
  const precast_tensor gate_up = {first, first_shape, NULL, 2, PRECAST_UINT8};
  const precast_tensor down = {second, second_shape, NULL, 2, PRECAST_UINT8};

  /* For each batch. */
  uint16_t x[TOKENS][HIDDEN];
  for (int token = 0; token < TOKENS; ++token) {
    for (int k = 0; k < HIDDEN; ++k) x[token][k] = to_bfloat16(x_at(token, k));
  }
  const int64_t rows[] = {TOKENS, HIDDEN}, slots[] = {TOKENS, TOP_K};
  const precast_tensor input = {upload(x, sizeof x, stream), rows, NULL, 2, PRECAST_BFLOAT16};
  const precast_tensor ids = {upload(IDS, sizeof IDS, stream), slots, NULL, 2, PRECAST_INT32};
  const precast_tensor weights = {upload(WEIGHTS, sizeof WEIGHTS, stream), slots, NULL, 2,
                                  PRECAST_FLOAT32};
  const precast_tensor output = {allocate(sizeof x), rows, NULL, 2, PRECAST_BFLOAT16};
  const precast_tensor* operands[] = {
      &input, &ids, NULL /* wide_ids */, &weights, NULL /* narrow_weights */, NULL /* expert_map */,
      &gate_up, &down, NULL /* gate_up_bias */, NULL /* down_bias */, &output};
  const precast_scalar scalars[] = {{.integer = SILU},  /* function */
                                    {.real = INFINITY}, /* limit */
                                    {.real = 1},        /* slope */
                                    {.real = 0},        /* offset */
                                    {.integer = 0}};    /* weights_on_input */
  precast_operator_args call = {.struct_size = sizeof call,
                                .operands = operands,
                                .operand_count = COUNT(operands),
                                .scalars = scalars,
                                .scalar_count = COUNT(scalars),
                                .stream = stream};
  check(precast_operator_workspace_bytes(moe, &call, &call.workspace_bytes));
  call.workspace = allocate(call.workspace_bytes);
  check(precast_operator_run(moe, &call));

  check_cuda(cuMemcpyDtoHAsync(y, (CUdeviceptr)output.data, sizeof x, stream));
  check_cuda(cuStreamSynchronize(stream));
  precast_operator_destroy(moe);
}

static void add_expert_on_host(int token, int expert, double weight, double y[HIDDEN]) {
  for (int i = 0; i < INNER; ++i) {
    double gate = 0, up = 0;
    for (int k = 0; k < HIDDEN; ++k) {
      gate += SCALE * level_at(2 * expert, i, k) * x_at(token, k);
      up += SCALE * level_at(2 * expert + 1, i, k) * x_at(token, k);
    }
    const double inner = gate / (1 + exp(-gate)) * up;
    for (int n = 0; n < HIDDEN; ++n) {
      y[n] += weight * SCALE * level_at(FIRST_DOWN + expert, n, i) * inner;
    }
  }
}

int main(int count, char** arguments) {
  uint16_t y[TOKENS][HIDDEN];
  precast_pack* pack;
  check(precast_pack_open(count > 1 ? arguments[1] : NULL, &pack));
  run_on_gpu(pack, y);
  precast_pack_close(pack);

  int is_right = 1;
  for (int token = 0; token < TOKENS; ++token) {
    double expected[HIDDEN] = {0}, largest = 0;
    for (int slot = 0; slot < TOP_K; ++slot) {
      const int expert = IDS[token][slot];
      if (expert >= 0) add_expert_on_host(token, expert, WEIGHTS[token][slot], expected);
    }
    for (int n = 0; n < HIDDEN; ++n) largest = fmax(largest, fabs(expected[n]));
    for (int n = 0; n < HIDDEN; ++n) {
      const double found = from_bfloat16(y[token][n]);
      printf("%9.4f %9.4f\n", found, expected[n]);
      is_right &= fabs(found - expected[n]) <= 0.02 * largest; /* The GPU rounds three times. */
    }
  }
  puts(is_right ? "right" : "wrong");
  return is_right ? 0 : 1;
}
