/* Prepares a weight [64, 256] from made-up addresses: c_prepare PACK DTYPE [FIELD[=NUMBER]...] */
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char** fields;

/* What follows the field's name among the arguments, or NULL. */
static const char* find(const char* name) {
  const size_t length = strlen(name);
  for (char** field = fields; *field; ++field) {
    if (strcspn(*field, "=") == length && !strncmp(*field, name, length)) return *field + length;
  }
  return NULL;
}

static int number(const char* name, int otherwise) {
  return find(name) ? atoi(find(name) + 1) : otherwise;
}

static void* address(const char* name) { return find(name) ? (void*)((uintptr_t)1 << 40) : NULL; }

int main(int argc, char** argv) {
  if (argc < 3) return 99;
  fields = argv + 3;
  const precast_weight_desc desc = {
      .struct_size = sizeof desc,
      .dtype = argv[2],
      .n = 64,
      .k = 256,
      .group_size = number("group_size", 0),
      .group_offset = number("group_offset", 0),
      .activation = number("activation", PRECAST_BFLOAT16),
      .block_rows = number("block_rows", 0),
      .activation_group_size = number("activation_group_size", 0),
      .ordered_columns = number("ordered_columns", 0),
  };
  const precast_prepare_args args = {
      .struct_size = sizeof args,
      .codes = address("codes"),
      .scales = address("scales"),
      .zeros = address("zeros"),
      .prepared = (void*)((uintptr_t)1 << 41),
      .scale_dtype = number("scale_dtype", PRECAST_FLOAT32),
      .float_zeros = address("float_zeros"),
      .offsets = address("offsets"),
      .table = address("table"),
      .global_scale = address("global_scale"),
      .column_order = address("column_order"),
  };
  precast_pack* pack;
  precast_plan* plan;
  precast_status status = precast_pack_open(argv[1], &pack);
  if (!status) status = precast_plan_create(pack, &desc, &plan);
  if (!status) status = precast_prepare(plan, &args);
  if (status) fprintf(stderr, "%s\n", precast_last_error());
  return (int)status;
}
