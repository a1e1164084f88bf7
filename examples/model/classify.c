/* Classifies an image on the CPU, with no Python in the process.
 *
 *   classify MODEL.precast IMAGE.ppm [LABELS.txt]
 *
 * The model takes a float32 [batch, 3, height, width] with ImageNet's normalisation, and its first
 * output is the float32 logits. `convert photo.jpg -depth 8 photo.ppm` writes such an image.
 */
#include <ctype.h>
#include <math.h>
#include <precast.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHANNELS = 3, SHOWN = 5, MOST_AXES = 32, LARGEST_SIDE = 1 << 14 };

static const float MEANS[CHANNELS] = {0.485f, 0.456f, 0.406f};
static const float DEVIATIONS[CHANNELS] = {0.229f, 0.224f, 0.225f};
static const double CROP = 0.875; /* the share of the image that the model sees */

typedef struct {
  long width, height;
  unsigned char* pixels;
} image;

static void stop(const char* subject, const char* cause) {
  fprintf(stderr, "%s: %s\n", subject, cause);
  exit(1);
}

static void check(precast_status status) {
  if (status != PRECAST_OK) stop("Precast", precast_last_error());
}

/* malloc aligns to the 16 bytes that a model's arrays need. */
static void* allocate(size_t bytes) {
  void* memory = malloc(bytes ? bytes : 1);
  if (!memory) stop("classify", "out of memory");
  return memory;
}

/* The next number of a PPM's header, with the one blank after it, or 0. */
static long read_number(FILE* file) {
  long number = 0;
  int next = fgetc(file);
  for (int in_comment = 0; next != EOF; next = fgetc(file)) {
    in_comment = next == '#' || (in_comment && next != '\n');
    if (!in_comment && !isspace(next)) break;
  }
  for (; isdigit(next) && number <= LARGEST_SIDE; next = fgetc(file)) {
    number = 10 * number + next - '0';
  }
  return isspace(next) && number <= LARGEST_SIDE ? number : 0;
}

static image read_image(const char* path) {
  const char* advice = "it is no whole binary PPM with 8 bits a colour: convert it to one";
  FILE* file = fopen(path, "rb");
  if (!file) stop(path, "cannot open it");
  if (fgetc(file) != 'P' || fgetc(file) != '6') stop(path, advice);
  image found;
  found.width = read_number(file);
  found.height = read_number(file);
  const size_t bytes = (size_t)(found.width * found.height * CHANNELS);
  if (!bytes || read_number(file) != 255) stop(path, advice);
  found.pixels = allocate(bytes);
  if (fread(found.pixels, 1, bytes, file) != bytes) stop(path, advice);
  fclose(file);
  return found;
}

/* The mean of one channel over a square, from 0 to 1. */
static float mean_of(const image* source, int channel, double left, double top, double side) {
  double sum = 0;
  for (long y = (long)top; y < top + side && y < source->height; ++y) {
    for (long x = (long)left; x < left + side && x < source->width; ++x) {
      const double across = fmin(x + 1, left + side) - fmax(x, left);
      const double down = fmin(y + 1, top + side) - fmax(y, top);
      sum += across * down * source->pixels[(y * source->width + x) * CHANNELS + channel];
    }
  }
  return (float)(sum / (side * side * 255));
}

/* Scales the middle of the image to [CHANNELS, height, width], and normalises it. */
static float* model_input(const image* source, int64_t height, int64_t width) {
  const double side = CROP * fmin((double)source->width / width, (double)source->height / height);
  const double left = (source->width - side * width) / 2,
               top = (source->height - side * height) / 2;
  float* values = allocate(CHANNELS * height * width * sizeof *values);
  for (int64_t at = 0; at < CHANNELS * height * width; ++at) {
    const int channel = (int)(at / (height * width));
    const double x = left + at % width * side, y = top + at / width % height * side;
    values[at] = (mean_of(source, channel, x, y, side) - MEANS[channel]) / DEVIATIONS[channel];
  }
  return values;
}

/* Memory for an output of this run. Eight bytes an element are enough for any type. */
static precast_tensor new_output(const precast_model* model, const precast_model_args* args,
                                 size_t number) {
  const precast_model_array* output = &precast_model_describe(model)->outputs[number];
  int64_t* shape = allocate(MOST_AXES * sizeof *shape);
  size_t bytes = sizeof(double);
  check(precast_model_output_shape(model, args, number, shape));
  for (int axis = 0; axis < output->ndim; ++axis) bytes *= (size_t)shape[axis];
  return (precast_tensor){allocate(bytes), shape, NULL, output->ndim, output->dtype};
}

static void print_label(FILE* labels, int64_t number) {
  rewind(labels);
  putchar(' ');
  for (int next; number >= 0 && (next = fgetc(labels)) != EOF;) {
    if (next == '\n') --number;
    if (number == 0 && next != '\n' && next != '\r') putchar(next);
  }
}

/* Prints the likeliest classes with their chances, and overwrites their logits. */
static void print_classes(float* logits, int64_t count, FILE* labels) {
  double peak = -INFINITY, total = 0;
  for (int64_t at = 0; at < count; ++at) peak = fmax(peak, logits[at]);
  for (int64_t at = 0; at < count; ++at) total += exp(logits[at] - peak);
  for (int64_t rank = 0; rank < SHOWN && rank < count; ++rank) {
    int64_t best = 0;
    for (int64_t at = 1; at < count; ++at) best = logits[at] > logits[best] ? at : best;
    printf("%.4f %ld", exp(logits[best] - peak) / total, (long)best);
    if (labels) print_label(labels, best);
    putchar('\n');
    logits[best] = -INFINITY;
  }
}

int main(int count, char** arguments) {
  if (count != 3 && count != 4) stop("usage", "classify MODEL.precast IMAGE.ppm [LABELS.txt]");
  FILE* labels = count == 4 ? fopen(arguments[3], "r") : NULL;
  if (count == 4 && !labels) stop(arguments[3], "cannot open it");
  const image source = read_image(arguments[2]);

  precast_model* model;
  check(precast_model_open(arguments[1], PRECAST_CPU, &model));
  const precast_model_info* info = precast_model_describe(model);
  const precast_model_array *input = info->inputs, *logits = info->outputs;
  if (info->input_count != 1 || input->ndim != 4 || input->shape[2] < 1 || input->shape[3] < 1 ||
      logits->ndim != 2 || logits->dtype != PRECAST_FLOAT32) {
    stop(arguments[1], "it is no float32 classifier of images of one size");
  }

  const int64_t shape[] = {1, CHANNELS, input->shape[2], input->shape[3]};
  const precast_tensor pixels = {model_input(&source, shape[2], shape[3]), shape, NULL, 4,
                                 PRECAST_FLOAT32};
  precast_tensor* outputs = allocate(info->output_count * sizeof *outputs);
  precast_model_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.inputs = &pixels;
  args.input_count = 1;
  for (size_t at = 0; at < info->output_count; ++at) outputs[at] = new_output(model, &args, at);
  args.outputs = outputs;
  args.output_count = info->output_count;
  check(precast_model_workspace_bytes(model, &args, &args.workspace_bytes));
  args.workspace = allocate(args.workspace_bytes);
  check(precast_model_run(model, &args));

  print_classes(outputs[0].data, outputs[0].shape[1], labels);
  precast_model_close(model);
  return 0;
}
