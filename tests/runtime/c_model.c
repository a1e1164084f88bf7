/* Usage: c_model MODEL DEVICE. The model doubles a float32 [batch, 4] three times.
 * It prints its description and its result, and then the status and message of each mistake. */
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static precast_model* model;

static void report(precast_status status) {
  printf("%d %s\n", (int)status, status ? precast_last_error() : "");
}

int main(int count, char** arguments) {
  const precast_status opened = precast_model_open(arguments[1], atoi(arguments[2]), &model);
  if (count != 3 || opened) return report(opened), 1;
  const precast_model_info* info = precast_model_describe(model);
  const precast_model_array* input = info->inputs;
  printf("%s %d [%ld %ld] [%s %s] %s %ld..%ld %s\n", input->name, input->dtype,
         (long)input->shape[0], (long)input->shape[1], input->axes[0], input->axes[1],
         info->dimensions->name, (long)info->dimensions->least, (long)info->dimensions->most,
         info->outputs->name);

  /* The fake driver's GPU memory is the host's. */
  float *values = calloc(16, sizeof *values), *results = calloc(16, sizeof *results);
  const int64_t shape[] = {2, 4}, other_shape[] = {3, 4}, strides[] = {1, 2};
  int64_t found[2];
  const precast_tensor x = {values, shape, NULL, 2, PRECAST_FLOAT32};
  const precast_tensor y = {results, found, NULL, 2, PRECAST_FLOAT32};
  precast_model_args right, wrong;
  memset(&right, 0, sizeof right);
  right.struct_size = sizeof right;
  right.inputs = &x, right.input_count = 1, right.outputs = &y, right.output_count = 1;
  if (precast_model_output_shape(model, &right, 0, found)) return 2;
  if (precast_model_workspace_bytes(model, &right, &right.workspace_bytes)) return 3;
  right.workspace = (char*)malloc(right.workspace_bytes + 1) + 1;
  values[7] = 1.5f;
  if (precast_model_run(model, &right)) return 4;
  printf("%g\n", results[7]);

  const precast_tensor outputs[] = {
      {values, shape, NULL, 2, PRECAST_FLOAT32},
      {results, other_shape, NULL, 2, PRECAST_FLOAT32},
      {results, shape, strides, 2, PRECAST_FLOAT32},
      {results + 1, shape, NULL, 2, PRECAST_FLOAT32},
      {NULL, shape, NULL, 2, PRECAST_FLOAT32},
      {results, shape, NULL, 2, PRECAST_FLOAT16},
      {results, NULL, NULL, 2, PRECAST_FLOAT32},
      {(char*)right.workspace + 15, shape, NULL, 2, PRECAST_FLOAT32},
  };
  for (size_t at = 0; at < sizeof outputs / sizeof *outputs; ++at) {
    wrong = right, wrong.outputs = &outputs[at], report(precast_model_run(model, &wrong));
  }
  wrong = right, wrong.workspace_bytes -= 1, report(precast_model_run(model, &wrong));
  wrong = right, wrong.inputs = NULL, report(precast_model_run(model, &wrong));
  wrong = right, wrong.output_count = 2, report(precast_model_run(model, &wrong));
  report(precast_model_output_shape(model, &right, 1, found));
  report(precast_model_run(NULL, &right));
  wrong = right, wrong.stream = &wrong, report(precast_model_run(model, &wrong));
  precast_model_close(model);
  precast_model_close(NULL);
  return 0;
}
