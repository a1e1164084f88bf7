#include "plan.h"

#include <algorithm>

#include "error.h"

namespace precast {
namespace {

constexpr int64_t kMaxSize = (int64_t{1} << 31) - 256;  // tiles may overhang and stay in int32
constexpr int64_t kAlignment = 16;
constexpr int64_t kRowsPerLaunch = 1 << 18;  // a grid holds at most 65535 tiles of tokens

int64_t address_of(const void* pointer) { return reinterpret_cast<int64_t>(pointer); }

int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

const precast_weight_desc& checked(const precast_weight_desc& desc) {
  if (!desc.dtype)
    fail(PRECAST_INPUT_ERROR, "the weight's dtype is null: pass \"int4\" or \"uint4\"");
  if (std::min(desc.n, desc.k) < 1 || std::max(desc.n, desc.k) > kMaxSize) {
    fail(PRECAST_INPUT_ERROR, "the weight is [", desc.n, ", ", desc.k,
         "]: N and K must be from 1 to ", kMaxSize);
  }
  if (desc.group_offset < 0 || desc.group_offset >= std::max(desc.group_size, 1)) {
    fail(PRECAST_INPUT_ERROR, "group_offset is ", desc.group_offset,
         ": it must be 0, or less than the group size");
  }
  if (desc.options & ~uint64_t{PRECAST_BATCH_INVARIANT | PRECAST_DEPENDENT_LAUNCH}) {
    fail(PRECAST_INPUT_ERROR, "options is ", desc.options, ": pass only precast_option flags");
  }
  return desc;
}

void check_buffer(const void* pointer, const char* name) {
  if (!pointer || address_of(pointer) % kAlignment) {
    fail(PRECAST_INPUT_ERROR, name, " is null or unaligned: pass GPU memory aligned to ",
         kAlignment, " bytes");
  }
}

[[noreturn]] void refuse_overlap(const char* written, const char* read) {
  fail(PRECAST_INPUT_ERROR, written, " overlaps ", read,
       ", which would be overwritten while it is read: give ", written, " memory of its own");
}

}  // namespace

Plan::Plan(std::shared_ptr<const Pack> pack, const precast_weight_desc& desc,
           const std::optional<Pin>& pin)
    : pack_(std::move(pack)),
      device_(device(checked(desc).device)),
      family_(find_family(*pack_, device_, desc)),
      activation_(desc.activation) {
  const int64_t columns = desc.k + desc.group_offset;
  weight_.N = padded_.N = desc.n;
  weight_.K = desc.k;
  weight_.group_size = desc.group_size;
  weight_.group_offset = desc.group_offset;
  weight_.groups = desc.group_size ? ceil_div(columns, desc.group_size) : 1;
  padded_.K = ceil_div(columns, family_.column_multiple) * family_.column_multiple;
  padded_.processors = device_.processors;
  padded_.dependent = (desc.options & PRECAST_DEPENDENT_LAUNCH) && device_.capability >= 90;
  prepared_bytes_ = family_.prepared_bytes(weight_);

  const DeviceGuard guard(device_);
  for (const Kernel* kernel : family_.preparation)
    preparation_.emplace_back(pack_, *kernel, device_);
  gather_.emplace(pack_, *family_.gather, device_);
  const std::vector<Option> options = load_options(pin);
  if (pin) {
    choices_.push_back({1, options.front(), nullptr});
  } else if (desc.options & PRECAST_BATCH_INVARIANT) {
    choices_ = choose(with_one_arithmetic(options, padded_), family_, device_, desc.k, padded_);
  } else {
    choices_ = choose(options, family_, device_, desc.k, padded_);
  }
}

// Everything is loaded now, so that no later call waits for the driver or breaks a capture.
std::vector<Option> Plan::load_options(const std::optional<Pin>& pin) const {
  std::vector<Option> options;
  for (const Variant& variant : family_.variants) {
    if (variant.kernel->shared_bytes > device_.shared_bytes) continue;
    if (pin && pin->schedule != variant.schedule) continue;
    const LoadedKernel kernel(pack_, *variant.kernel, device_);
    for (int64_t split = 1; split <= variant.max_split; ++split) {
      if (pin && pin->split != split) continue;
      const int64_t usable = kernel.usable_processors(split);
      if (usable > 0) options.push_back({&variant, kernel, split, usable});
    }
  }
  if (options.empty()) {
    fail(PRECAST_UNSUPPORTED_ERROR,
         pin ? "the schedule " + pin->schedule + " cannot run" : "no schedule fits", " on ",
         device_.name, ", which has ", device_.shared_bytes,
         " bytes of shared memory for a block: build the pack for this GPU's architecture");
  }
  return options;
}

const Choice& Plan::choice(int64_t m) const {
  return *std::partition_point(choices_.begin(), choices_.end() - 1,
                               [m](const Choice& choice) { return choice.largest_m < m; });
}

void Plan::prepare(const precast_prepare_args& args) const {
  const bool has_zeros = family_.weight.front() == 'u';
  if (!args.codes || !args.scales || has_zeros != (args.zeros != nullptr)) {
    fail(PRECAST_INPUT_ERROR, "a ", family_.weight,
         " weight is incomplete: pass codes, scales and ", has_zeros ? "zeros" : "no zeros");
  }
  if (args.scale_dtype < PRECAST_FLOAT16 || args.scale_dtype > PRECAST_FLOAT32) {
    fail(PRECAST_INPUT_ERROR, "scale_dtype is ", args.scale_dtype, ": pass a precast_dtype");
  }
  check_buffer(args.prepared, "prepared");
  Variables variables = weight_;
  variables.codes = address_of(args.codes);
  variables.scales = address_of(args.scales);
  variables.zeros = address_of(args.zeros);
  variables.scale_dtype = args.scale_dtype;
  variables.weight = address_of(args.prepared);
  const DeviceGuard guard(device_);
  for (const LoadedKernel& kernel : preparation_) {
    kernel.launch(variables, static_cast<CUstream>(args.stream));
  }
}

int64_t Plan::workspace_bytes(const precast_tensor& x) const {
  return workspace_bytes(Rows(x, "x", activation_, weight_.K));
}

int64_t Plan::workspace_bytes(const Rows& x) const {
  if (x.count > kMaxSize) {
    fail(PRECAST_INPUT_ERROR, "x has ", x.count, " rows: pass at most ", kMaxSize, " at a time");
  }
  const bool aligned = (x.address | x.stride() * kElementBytes) % kAlignment == 0;
  const bool in_place = x.is_matrix() && aligned && padded_.K == weight_.K;
  return in_place ? 0 : x.count * padded_.K * kElementBytes;
}

void Plan::check_output(const precast_matmul_args& args, const Rows& x, const Rows& y) const {
  const int leading = args.x->ndim - 1;
  if (args.y->ndim != args.x->ndim ||
      !std::equal(args.x->shape, args.x->shape + leading, args.y->shape)) {
    fail(PRECAST_INPUT_ERROR, "out has shape ", shape_text(*args.y), " and x has shape ",
         shape_text(*args.x), ": all axes but the last must be equal");
  }
  if (!y.count) return;
  if (!y.is_matrix()) {
    fail(PRECAST_INPUT_ERROR,
         "out must have contiguous rows at one stride, which do not overlap: "
         "pass a contiguous out, or none");
  }
  if (y.overlaps(x)) refuse_overlap("out", "x");
  const int64_t prepared = address_of(args.prepared);
  if (y.span.intersects({prepared, prepared + prepared_bytes_}))
    refuse_overlap("out", "the weight");
}

void Plan::matmul(const precast_matmul_args& args) const {
  if (!args.x || !args.y) fail(PRECAST_INPUT_ERROR, "x or y is null: pass both");
  check_buffer(args.prepared, "prepared");
  const Rows x(*args.x, "x", activation_, weight_.K), y(*args.y, "out", activation_, weight_.N);
  x.check_address("x");
  y.check_address("out");
  check_output(args, x, y);
  Variables variables = padded_;
  variables.weight = address_of(args.prepared);
  Span bias_span{0, 0};
  if (args.bias) {
    const Rows bias(*args.bias, "bias", activation_, weight_.N);
    bias.check_address("bias");
    if (args.bias->ndim != 1) {
      fail(PRECAST_INPUT_ERROR, "bias has shape ", shape_text(*args.bias),
           ": pass a bias of shape [", weight_.N, "]");
    }
    if (y.count && y.overlaps(bias)) refuse_overlap("out", "bias");
    variables.bias = bias.address;
    variables.bias_stride = bias.column.stride;
    bias_span = bias.span;
  }
  if (!x.count) return;

  const auto stream = static_cast<CUstream>(args.stream);
  const DeviceGuard guard(device_);
  variables.x = x.address;
  variables.x_stride = x.stride();
  if (const int64_t needed = workspace_bytes(x)) {
    if (args.workspace_bytes < static_cast<size_t>(needed)) {
      fail(PRECAST_INPUT_ERROR, "the workspace has ", args.workspace_bytes, " bytes: pass the ",
           needed, " that precast_workspace_bytes reports for this x");
    }
    check_buffer(args.workspace, "workspace");
    variables.x = address_of(args.workspace);
    variables.x_stride = padded_.K;
    const Span prepared{variables.weight, variables.weight + prepared_bytes_};
    for (const Span& other : {x.span, y.span, bias_span, prepared}) {
      if (other.intersects({variables.x, variables.x + needed}))
        refuse_overlap("workspace", "an argument");
    }
    gather(x, variables.x, stream);
  }
  variables.y = y.address;
  variables.y_stride = y.stride();
  const Option& option = choice(x.count).option;
  variables.split = option.split;
  for (int64_t left = x.count; left > 0; left -= variables.M) {
    variables.M = std::min(left, kRowsPerLaunch);
    option.kernel.launch(variables, stream);
    variables.x += variables.M * variables.x_stride * kElementBytes;
    variables.y += variables.M * variables.y_stride * kElementBytes;
  }
}

// The kernel walks three row axes; any further ones take a launch for each position.
void Plan::gather(const Rows& x, int64_t workspace, CUstream stream) const {
  constexpr int kKernelAxes = 3;
  const auto axis = [&](int index) { return index < x.rank ? x.axes[index] : Axis{1, 0}; };
  Variables variables = weight_;
  variables.M = axis(0).size * axis(1).size * axis(2).size;
  variables.inner_rows = axis(0).size;
  variables.middle_rows = axis(1).size;
  variables.column_stride = x.column.stride;
  variables.x_stride = axis(0).stride;
  variables.middle_stride = axis(1).stride;
  variables.outer_stride = axis(2).stride;
  variables.y_stride = padded_.K;
  for (int64_t row = 0; row < x.count; row += variables.M) {
    variables.x = x.address;
    int64_t position = row / variables.M;
    for (int index = kKernelAxes; index < x.rank; ++index) {
      variables.x += position % axis(index).size * axis(index).stride * kElementBytes;
      position /= axis(index).size;
    }
    variables.y = workspace + row * padded_.K * kElementBytes;
    gather_->launch(variables, stream);
  }
}

precast_private_choice Plan::explain(int64_t m) const {
  Choice chosen = choice(m);
  const Variant& variant = *chosen.option.variant;
  if (chosen.record && (m - 1) / variant.tokens != (chosen.record->m - 1) / variant.tokens) {
    chosen.record = nullptr;  // a different grid from the one that was timed
  }
  return {variant.kernel->name.c_str(),
          variant.schedule.c_str(),
          family_.architecture.c_str(),
          origin(chosen, device_),
          chosen.record ? chosen.record->gpu.c_str() : "",
          chosen.record ? chosen.record->m : 0,
          chosen.option.split};
}

void Plan::compare(const precast_private_comparison& comparison, CUstream stream) const {
  Variables variables = weight_;
  variables.M = comparison.m;
  variables.y = comparison.y;
  variables.bounds = comparison.bounds;
  variables.m_period = comparison.m_period;
  variables.n_period = comparison.n_period;
  variables.report = comparison.report;
  const DeviceGuard guard(device_);
  LoadedKernel(pack_, *family_.compare, device_).launch(variables, stream);
}

}  // namespace precast
