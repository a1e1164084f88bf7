/* Binds the operator `mixed` of test_operators.py by name, and runs it.
 * Usage: c_operator PACK NAME DTYPE ROWS WORKSPACE_BYTES
 * It prints the workspace that the call needs, or else the status and the message. */
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                         \
  do {                                                      \
    const precast_status status = (call);                   \
    if (status != PRECAST_OK) {                             \
      printf("%d %s\n", (int)status, precast_last_error()); \
      return 1;                                             \
    }                                                       \
  } while (0)

static void* address(int64_t number) { return (void*)(number << 36); }

int main(int count, char** arguments) {
  if (count != 6) return 2;
  precast_pack* pack;
  CHECK(precast_pack_open(arguments[1], &pack));

  const precast_attribute dtype = {"dtype", arguments[3]};
  const precast_size width = {"n", 64};
  precast_operator_desc desc = {0};
  desc.struct_size = sizeof desc;
  desc.name = arguments[2];
  desc.attributes = &dtype;
  desc.attribute_count = arguments[3][0] ? 1 : 0;
  desc.sizes = &width;
  desc.size_count = 1;
  precast_operator* bound;
  CHECK(precast_operator_bind(pack, &desc, &bound));
  precast_pack_close(pack);

  const int64_t shape[] = {atoi(arguments[4]), 64};
  const precast_tensor x = {address(1), shape, NULL, 2, PRECAST_BFLOAT16};
  const precast_tensor state = {address(2), shape + 1, NULL, 1, PRECAST_FLOAT32};
  const precast_tensor y = {address(4), shape, NULL, 2, PRECAST_BFLOAT16};
  const precast_tensor best = {address(5), shape, NULL, 1, PRECAST_INT64};
  const precast_tensor* operands[] = {&x, &state, NULL, &y, &best};
  precast_scalar scalars[3];
  scalars[0].real = 0.5;
  scalars[1].real = 0.25;
  scalars[2].integer = 3;
  precast_operator_args args = {0};
  args.struct_size = sizeof args;
  args.operands = operands;
  args.operand_count = 5;
  args.scalars = scalars;
  args.scalar_count = 3;
  args.stream = (void*)7;
  size_t needed;
  CHECK(precast_operator_workspace_bytes(bound, &args, &needed));
  args.workspace = address(6);
  args.workspace_bytes = (size_t)atoi(arguments[5]);
  CHECK(precast_operator_run(bound, &args));
  precast_operator_destroy(bound);
  printf("%zu\n", needed);
  return 0;
}
