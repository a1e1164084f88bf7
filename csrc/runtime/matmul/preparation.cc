#include "matmul/preparation.h"

#include "core/address.h"
#include "core/dtype.h"

namespace precast {
namespace {

#define PRECAST_MEMBER(name) &Variables::name,
constexpr int64_t Variables::* kSettings[kMaxSettings] = {PRECAST_SETTINGS(PRECAST_MEMBER)};
#undef PRECAST_MEMBER

void check_scale_dtype(const Served& served, int64_t dtype) {
  const int64_t fixed = served.scale_dtype;
  if (fixed ? dtype == fixed : is_wide_float(dtype)) return;
  fail(PRECAST_INPUT_ERROR, "scale_dtype is ", dtype, " (", dtype_name(dtype), "): pass ",
       served.weight, "'s scales as ", fixed ? dtype_name(fixed) : "float16, bfloat16 or float32");
}

void check_parts(const Layer& layer, const precast_prepare_args& args) {
  const std::string& weight = layer.served.weight;
  const bool has_float_zeros = layer.served.zeros == Served::Zeros::kFloat;
  const bool has_table = layer.served.has_table;
  const auto check = [&](const void* part, const char* name, bool needed, bool allowed) {
    if (!part && needed) {
      fail(PRECAST_INPUT_ERROR, name, " is null, but this ", weight, " weight needs it: pass it");
    }
    if (part && !allowed) {
      fail(PRECAST_INPUT_ERROR, name, " is set, but this ", weight,
           " weight has none: pass NULL, or describe the weight differently");
    }
  };
  check(args.codes, "codes", true, true);
  check(args.scales, "scales", layer.group_size != 0, true);
  check(args.zeros, "zeros", false, layer.served.zeros == Served::Zeros::kInteger);
  check(args.float_zeros, "float_zeros", false, has_float_zeros);
  check(args.offsets, "offsets", false, has_float_zeros);
  check(args.table, "table", has_table, has_table);
  check(args.column_order, "column_order", layer.ordered, layer.ordered);
  if (has_float_zeros && !args.float_zeros == !args.offsets) {
    fail(PRECAST_INPUT_ERROR, "a ", weight,
         " weight has either float_zeros or offsets: pass exactly one of them");
  }
  if (args.scales) check_scale_dtype(layer.served, args.scale_dtype);
  check_buffer(args.prepared, "prepared");
}

// The copy runs on with -1 up to the width, so that a kernel may read all of that.
void keep_column_order(const Layer& layer, const Device& device, const int32_t* order, int64_t copy,
                       void* stream) {
  const size_t given = layer.positions * sizeof *order, kept = layer.width * sizeof *order;
  device.copy(copy, address_of(order), given, Device::Direction::kWithin, stream);
  if (kept > given) device.fill(copy + given, 0xFF, kept - given, stream);
}

}  // namespace

Preparation::Preparation(const std::shared_ptr<const Pack>& pack, const Layer& layer,
                         const Device& device)
    : layer_(layer), device_(device) {
  for (const Kernel* kernel : layer.family.preparation) {
    kernels_.emplace_back(pack, *kernel, device);
  }
}

void Preparation::run(const precast_prepare_args& args) const {
  check_parts(layer_, args);
  Variables variables = layer_.variables();
  variables.codes = address_of(args.codes);
  variables.scales = address_of(args.scales);
  variables.scale_dtype = args.scales ? args.scale_dtype : int64_t{PRECAST_FLOAT32};
  variables.zeros = address_of(args.zeros);
  variables.float_zeros = address_of(args.float_zeros);
  variables.offsets = address_of(args.offsets);
  variables.table = address_of(args.table);
  variables.global_scale = address_of(args.global_scale);
  variables.weight = address_of(args.prepared);
  variables.column_order = layer_.column_order(variables.weight);
  for (size_t index = 0; index < layer_.served.settings.size(); ++index) {
    variables.*kSettings[index] = layer_.served.settings[index];
  }
  if (layer_.ordered) {
    keep_column_order(layer_, device_, args.column_order, variables.column_order, args.stream);
  }
  for (const LoadedKernel& kernel : kernels_) kernel.launch(variables, args.stream);
}

}  // namespace precast
