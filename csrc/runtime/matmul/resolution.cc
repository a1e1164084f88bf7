#include "matmul/resolution.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/dtype.h"
#include "core/error.h"

namespace precast {
namespace {

// Preparation repeats a scale over the smaller groups and blocks that it covers.
bool fits(const Served& served, const precast_weight_desc& desc) {
  if (served.weight != desc.dtype || std::max(desc.block_rows, 1) % served.block_rows) return false;
  if (!served.group_size || !desc.group_size) return served.group_size == desc.group_size;
  return desc.group_size % served.group_size == 0;
}

auto merit(const Resolution& resolution) {
  const auto [family, served] = resolution;
  const Architecture& images = family->architecture;
  return std::tuple(images.is_exact, images.capability, served->group_size, served->block_rows);
}

std::string group_suffix(int64_t group_size, const char* otherwise) {
  return group_size ? "_g" + std::to_string(group_size) : otherwise;
}

std::string format_name(const Family& family, const Served& served) {
  const std::string grouping =
      served.block_rows > 1 ? "_block" : group_suffix(served.group_size, "_channel");
  return served.weight + grouping + "_" + family.activation +
         group_suffix(family.activation_group_size, "");
}

[[noreturn]] void refuse_device(const Pack& pack, const DeviceFacts& device) {
  std::set<std::string> architectures;
  for (const Family& family : pack.families) architectures.insert(family.architecture.name);
  if (architectures.empty()) {
    fail(PRECAST_UNSUPPORTED_ERROR, "the pack has no matmul for any GPU: build a wheel or a pack ",
         "that has one for ", device.architecture);
  }
  fail(PRECAST_UNSUPPORTED_ERROR, "there are no kernels for ", device.place, " (", device.name,
       ", ", device.architecture, "), only for ", listed(architectures), ": ", device.advice);
}

// A pack may serve hundreds of formats, so this lists only the nearest that there are.
[[noreturn]] void refuse_format(const Pack& pack, const DeviceFacts& device,
                                const precast_weight_desc& desc) {
  const std::string activation = dtype_name(desc.activation);
  std::set<std::string> same_pair, same_weight, other_weights, activations;
  for (const Family& family : pack.families) {
    if (!device.runs(family.architecture)) continue;
    activations.insert(family.activation);
    const bool same_activation = family.activation == activation;
    for (const Served& served : family.served) {
      if (served.weight == desc.dtype) {
        (same_activation ? same_pair : same_weight).insert(format_name(family, served));
      } else if (same_activation) {
        other_weights.insert(served.weight);
      }
    }
  }
  if (activations.empty()) refuse_device(pack, device);
  const std::string nearest = !same_pair.empty()     ? listed(same_pair)
                              : !same_weight.empty() ? listed(same_weight)
                              : !other_weights.empty()
                                  ? listed(other_weights) + " weights with " + activation
                                  : "other weights with " + listed(activations);
  const std::string blocks =
      desc.block_rows > 1 ? " in blocks of " + std::to_string(desc.block_rows) + " rows" : "";
  fail(PRECAST_UNSUPPORTED_ERROR, "there are no kernels for ", desc.dtype,
       group_suffix(desc.group_size, "_channel"), " weights", blocks, " with ", activation,
       group_suffix(desc.activation_group_size, ""), " on ", device.name,
       ", and the nearest are for ", nearest,
       ": use one of those, or build a wheel or a pack (`precast-build pack`) from a catalog that "
       "has this format; the release catalog has them all, and `precast info` lists the packs "
       "that are installed");
}

}  // namespace

Resolution resolve(const Pack& pack, const DeviceFacts& device, const precast_weight_desc& desc) {
  Resolution best{};
  for (const Family& family : pack.families) {
    if (!device.runs(family.architecture) || family.activation != dtype_name(desc.activation) ||
        family.activation_group_size != desc.activation_group_size) {
      continue;
    }
    for (const Served& served : family.served) {
      const Resolution found{&family, &served};
      if (fits(served, desc) && (!best.family || merit(found) > merit(best))) best = found;
    }
  }
  if (!best.family) refuse_format(pack, device, desc);
  return best;
}

}  // namespace precast
