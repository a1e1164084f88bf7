/* Runs the function `shares` of a pack on the CPU, and prints its workspace and its results. */
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>

static void check(precast_status status) {
  if (status == PRECAST_OK) return;
  fprintf(stderr, "%s\n", precast_last_error());
  exit(1);
}

int main(int count, char** words) {
  float x[2][4] = {{1, 1, 2, 4}, {0, 3, 0, 1}}, y[2][4];
  const int64_t shape[] = {2, 4};
  const precast_tensor input = {x, shape, NULL, 2, PRECAST_FLOAT32};
  const precast_tensor output = {y, shape, NULL, 2, PRECAST_FLOAT32};
  const precast_tensor* operands[] = {&input, &output};
  const precast_size width = {"n", 4};
  const precast_operator_desc desc = {sizeof desc, "shares", NULL, 0, &width, 1, PRECAST_CPU};
  precast_operator_args args = {.struct_size = sizeof args, .operands = operands};
  precast_pack* pack;
  precast_operator* shares;
  if (count != 2) return 2;

  args.operand_count = 2;
  check(precast_pack_open(words[1], &pack));
  check(precast_operator_bind(pack, &desc, &shares));
  check(precast_operator_workspace_bytes(shares, &args, &args.workspace_bytes));
  args.workspace = malloc(args.workspace_bytes);
  check(precast_operator_run(shares, &args));
  printf("%zu\n", args.workspace_bytes);
  for (int i = 0; i < 8; ++i) printf("%g\n", y[i / 4][i % 4]);
  free(args.workspace);
  precast_operator_destroy(shares);
  precast_pack_close(pack);
  return 0;
}
