/* Runs a norm, RoPE with the cache write, attention and sampling over a short prompt, and prints
 * attention's result beside what the host works out. A real model has matmuls between them.
 * Its argument is a pack file, if the kernels are not the library's own. */
#include <math.h>

#include "common.h"

enum { TOKENS = 5, HEADS = 2, KV_HEADS = 1, SIZE = 64, HALF = SIZE / 2 };
enum { KEY = HEADS, VALUE = KEY + KV_HEADS, WIDTH = (VALUE + KV_HEADS) * SIZE }; /* q, k, v */
enum { PAGES = 4, PAGE_SIZE = 16, PAGE = 2 }; /* The prompt lies in that one page. */

static const double EPS = 1e-6, SCALE = 0.125;

/* Made-up values in place of a model's. */
static float x_at(int token, int i) { return (float)((token * (i + 3) + i * i / 5) % 9 - 4); }
static double angle_at(int position, int pair) { return position * pow(1e4, -1.0 * pair / HALF); }

static precast_operator* bind(const precast_pack* pack, const char* name,
                              const precast_attribute* attributes, size_t attribute_count,
                              const precast_size* sizes, size_t size_count) {
  const precast_operator_desc desc = {sizeof desc, name,       attributes, attribute_count,
                                      sizes,       size_count, 0 /* device */};
  precast_operator* bound;
  check(precast_operator_bind(pack, &desc, &bound));
  return bound;
}

/* An engine would bind once, keep the operator, and share one workspace between its calls. */
static void run_once(precast_operator* bound, const precast_tensor** operands, size_t operand_count,
                     const precast_scalar* scalars, size_t scalar_count, CUstream stream) {
  precast_operator_args call = {sizeof call,  operands, operand_count, scalars,
                                scalar_count, NULL,     0,             stream};
  check(precast_operator_workspace_bytes(bound, &call, &call.workspace_bytes));
  call.workspace = allocate(call.workspace_bytes);
  check(precast_operator_run(bound, &call));
  check_cuda(cuStreamSynchronize(stream));
  precast_operator_destroy(bound);
}

/* Returns [TOKENS, WIDTH], which stands for a fused projection. */
static uint16_t* normalize(const precast_pack* pack, CUstream stream) {
  uint16_t values[TOKENS][WIDTH];
  float ones[WIDTH];
  for (int i = 0; i < WIDTH; ++i) {
    for (int token = 0; token < TOKENS; ++token) values[token][i] = to_bfloat16(x_at(token, i));
    ones[i] = 1;
  }
  const int64_t shape[] = {TOKENS, WIDTH};
  const precast_tensor x = {upload(values, sizeof values, stream), shape, NULL, 2,
                            PRECAST_BFLOAT16};
  const precast_tensor weight = {upload(ones, sizeof ones, stream), shape + 1, NULL, 1,
                                 PRECAST_FLOAT32};
  const precast_tensor y = {allocate(sizeof values), shape, NULL, 2, PRECAST_BFLOAT16};

  const precast_attribute attributes[] = {
      {"batched", "false"}, {"dtype", "bfloat16"}, {"result", "bfloat16"}, {"scaling", "none"}};
  precast_operator* norm = bind(pack, "precast.rms_norm", attributes, COUNT(attributes), NULL, 0);
  const precast_tensor* operands[] = {&x, &weight, NULL /* narrow_weight */, NULL /* residual */,
                                      &y};
  const precast_scalar scalars[] = {{.real = EPS}, {.integer = 1} /* dependent_launch */};
  run_once(norm, operands, COUNT(operands), scalars, COUNT(scalars), stream);
  return y.data;
}

static void rotate_and_store(const precast_pack* pack, uint16_t* fused,
                             const precast_tensor caches[2], CUstream stream) {
  float angles[TOKENS][SIZE];
  int32_t places[2][TOKENS]; /* positions, and slots */
  for (int token = 0; token < TOKENS; ++token) {
    for (int pair = 0; pair < HALF; ++pair) {
      angles[token][pair] = (float)cos(angle_at(token, pair));
      angles[token][HALF + pair] = (float)sin(angle_at(token, pair));
    }
    places[0][token] = token;
    places[1][token] = PAGE * PAGE_SIZE + token;
  }
  const int64_t q_shape[] = {TOKENS, HEADS, SIZE}, k_shape[] = {TOKENS, KV_HEADS, SIZE};
  const int64_t strides[] = {WIDTH, SIZE, 1}, table_shape[] = {TOKENS, SIZE};
  const precast_tensor q = {fused, q_shape, strides, 3, PRECAST_BFLOAT16};
  const precast_tensor k = {fused + KEY * SIZE, k_shape, strides, 3, PRECAST_BFLOAT16};
  const precast_tensor v = {fused + VALUE * SIZE, k_shape, strides, 3, PRECAST_BFLOAT16};
  const precast_tensor table = {upload(angles, sizeof angles, stream), table_shape, NULL, 2,
                                PRECAST_FLOAT32};
  int32_t* indices = upload(places, sizeof places, stream);
  const precast_tensor positions = {indices, q_shape, NULL, 1, PRECAST_INT32};
  const precast_tensor slots = {indices + TOKENS, q_shape, NULL, 1, PRECAST_INT32};

  const precast_attribute attributes[] = {{"cache", "bfloat16"}, {"dtype", "bfloat16"}};
  const precast_size sizes[] = {{"heads", HEADS},       {"kv_heads", KV_HEADS}, {"head_size", SIZE},
                                {"table_rows", TOKENS}, {"turned", SIZE}};
  precast_operator* rope =
      bind(pack, "precast.rope", attributes, COUNT(attributes), sizes, COUNT(sizes));
  const precast_tensor* operands[] = {
      &q, &k, &positions, NULL /* wide_positions */, &table, NULL, NULL, NULL, NULL /* norms */,
      &v, &caches[0], &caches[1], &slots, NULL /* wide_slots */, NULL, NULL /* scales */};
  const precast_scalar scalars[] = {{.integer = 1}, /* dependent_launch */
                                    {.integer = 0}, /* interleaved */
                                    {.real = EPS}};
  run_once(rope, operands, COUNT(operands), scalars, COUNT(scalars), stream);
}

/* Returns [TOKENS, HEADS * SIZE]. */
static void* attend(const precast_pack* pack, uint16_t* fused, const precast_tensor caches[2],
                    CUstream stream) {
  const int64_t shape[] = {1, TOKENS, HEADS, SIZE}, strides[] = {TOKENS * WIDTH, WIDTH, SIZE, 1};
  const int64_t ones[] = {1, 1};
  const int32_t page = PAGE, length = TOKENS;
  const precast_tensor q = {fused, shape, strides, 4, PRECAST_BFLOAT16};
  const precast_tensor pages = {upload(&page, sizeof page, stream), ones, NULL, 2, PRECAST_INT32};
  const precast_tensor lengths = {upload(&length, sizeof length, stream), ones, NULL, 1,
                                  PRECAST_INT32};
  const precast_tensor y = {allocate(TOKENS * HEADS * SIZE * sizeof(uint16_t)), shape, NULL, 4,
                            PRECAST_BFLOAT16};

  const precast_attribute attributes[] = {
      {"appends", "false"}, {"cache", "bfloat16"}, {"dtype", "bfloat16"}, {"head_size", "64"}};
  const precast_size sizes[] = {{"heads", HEADS}, {"kv_heads", KV_HEADS}};
  precast_operator* attention =
      bind(pack, "precast.attention", attributes, COUNT(attributes), sizes, COUNT(sizes));
  const precast_tensor* operands[] = {
      &q,       &caches[0], &caches[1],
      &pages,   NULL /* wide_page_table */,
      &lengths, NULL /* wide_lengths */,
      NULL,     NULL /* query_starts */,
      NULL,     NULL /* key_starts */,
      NULL,     NULL /* sinks */,
      NULL,     NULL /* the scales of FP8 */,
      &y};
  const precast_scalar scalars[] = {{.real = SCALE},
                                    {.integer = 1},  /* causal */
                                    {.integer = 0},  /* window */
                                    {.real = 0},     /* soft_cap */
                                    {.integer = 0},  /* max_queries */
                                    {.integer = 0},  /* batch_invariant */
                                    {.integer = 1}}; /* dependent_launch */
  run_once(attention, operands, COUNT(operands), scalars, COUNT(scalars), stream);
  return y.data;
}

/* Takes each row of `values` for logits, and returns the likeliest token of each. */
static void* choose(const precast_pack* pack, void* values, CUstream stream) {
  const int64_t shape[] = {TOKENS, HEADS * SIZE};
  const precast_tensor logits = {values, shape, NULL, 2, PRECAST_BFLOAT16};
  const precast_tensor ids = {allocate(TOKENS * sizeof(int32_t)), shape, NULL, 1, PRECAST_INT32};

  const precast_attribute attributes[] = {{"dtype", "bfloat16"}, {"result", "int32"}};
  precast_operator* sample = bind(pack, "precast.sample", attributes, COUNT(attributes), NULL, 0);
  const precast_tensor* operands[11] = {&logits, [10] = &ids}; /* with no settings by row */
  const precast_scalar scalars[] = {{.real = 0},     /* temperature */
                                    {.integer = 0},  /* top_k */
                                    {.real = 1},     /* top_p */
                                    {.real = 1},     /* repetition_penalty */
                                    {.integer = 0},  /* seed */
                                    {.integer = 0},  /* counter */
                                    {.integer = 1}}; /* dependent_launch */
  run_once(sample, operands, COUNT(operands), scalars, COUNT(scalars), stream);
  return ids.data;
}

/* An element of a token's q, k or v. */
static double fused_on_host(int token, int head, int i) {
  double squares = 0;
  for (int column = 0; column < WIDTH; ++column) squares += pow(x_at(token, column), 2);
  const double factor = 1 / sqrt(squares / WIDTH + EPS), angle = angle_at(token, i % HALF);
  const double own = factor * x_at(token, head * SIZE + i);
  const double other = factor * x_at(token, head * SIZE + (i + HALF) % SIZE);
  return head == VALUE ? own : own * cos(angle) + (i < HALF ? -other : other) * sin(angle);
}

static void attend_on_host(int token, int head, double y[SIZE]) {
  double total = 0;
  for (int key = 0; key <= token; ++key) {
    double score = 0;
    for (int i = 0; i < SIZE; ++i) {
      score += fused_on_host(token, head, i) * fused_on_host(key, KEY, i);
    }
    total += exp(score * SCALE);
    for (int i = 0; i < SIZE; ++i) y[i] += exp(score * SCALE) * fused_on_host(key, VALUE, i);
  }
  for (int i = 0; i < SIZE; ++i) y[i] /= total;
}

int main(int count, char** arguments) {
  const CUstream stream = start_gpu();
  precast_pack* pack;
  check(precast_pack_open(count > 1 ? arguments[1] : NULL, &pack));

  const int64_t shape[] = {PAGES, PAGE_SIZE, KV_HEADS, SIZE};
  const size_t cache_bytes = PAGES * PAGE_SIZE * KV_HEADS * SIZE * sizeof(uint16_t);
  const precast_tensor caches[] = {{allocate(cache_bytes), shape, NULL, 4, PRECAST_BFLOAT16},
                                   {allocate(cache_bytes), shape, NULL, 4, PRECAST_BFLOAT16}};
  uint16_t* fused = normalize(pack, stream);
  rotate_and_store(pack, fused, caches, stream);
  void* mixed = attend(pack, fused, caches, stream);
  void* chosen = choose(pack, mixed, stream);

  uint16_t y[TOKENS][HEADS * SIZE];
  uint32_t ids[TOKENS];
  check_cuda(cuMemcpyDtoHAsync(y, (CUdeviceptr)mixed, sizeof y, stream));
  check_cuda(cuMemcpyDtoHAsync(ids, (CUdeviceptr)chosen, sizeof ids, stream));
  check_cuda(cuStreamSynchronize(stream));
  precast_pack_close(pack);

  int is_right = 1;
  for (int token = 0; token < TOKENS; ++token) {
    double expected[HEADS * SIZE] = {0}, largest = -INFINITY;
    for (int head = 0; head < HEADS; ++head) attend_on_host(token, head, expected + head * SIZE);
    for (int i = 0; i < HEADS * SIZE; ++i) {
      const double found = from_bfloat16(y[token][i]);
      printf("%9.4f %9.4f\n", found, expected[i]);
      is_right &= fabs(found - expected[i]) <= 0.04; /* The GPU rounds four times. */
      largest = fmax(largest, found);
    }
    is_right &= ids[token] < HEADS * SIZE && from_bfloat16(y[token][ids[token]]) == largest;
  }
  puts(is_right ? "right" : "wrong");
  return is_right ? 0 : 1;
}
