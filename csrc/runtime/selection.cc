#include "selection.h"

#include <map>
#include <set>

#include "error.h"
#include "tensor.h"

namespace precast {
namespace {

constexpr int64_t kLargestModelledM = 16384;
// The gain that the model must promise before it replaces the choice at the next larger M.
constexpr double kMarginOverMeasured = 1.08, kMarginOverModelled = 1.02;

bool runs_on(const Family& family, const Device& device) {
  if (family.exact) return family.capability == device.capability;
  return family.capability / 10 == device.capability / 10 && family.capability <= device.capability;
}

std::string format_name(const std::string& weight, int64_t group_size) {
  return weight + (group_size ? "_g" + std::to_string(group_size) : "_channel");
}

std::string listed(const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

const Option* find_option(const std::vector<Option>& options, const Record& record) {
  for (const Option& option : options) {
    if (option.variant == record.variant && option.split == record.split) return &option;
  }
  return nullptr;
}

// By M. Another card's winners are inherited only if it has as many SMs to fill.
std::map<int64_t, const Record*> usable_records(const std::vector<Option>& options,
                                                const Family& family, const Device& device,
                                                int64_t n, int64_t k) {
  std::map<int64_t, const Record*> records;
  for (const Record& record : family.records) {
    if (record.n != n || record.k != k || record.processors != device.processors) continue;
    if (!find_option(options, record)) continue;
    if (!records.count(record.m) || record.gpu == device.name) records[record.m] = &record;
  }
  return records;
}

// Tiles have multiples of 8 tokens, and small ones matter only while M is small.
std::set<int64_t> bucket_limits(const std::map<int64_t, const Record*>& records) {
  std::set<int64_t> limits;
  const auto width = [](int64_t m) { return m < 64 ? 8 : m < 512 ? 32 : m < 4096 ? 128 : 1024; };
  for (int64_t m = 8; m <= kLargestModelledM; m += width(m)) limits.insert(m);
  for (const auto& [m, record] : records) limits.insert(m);
  return limits;
}

double modelled(const Option& option, Variables variables, int64_t m) {
  variables.M = m;
  variables.split = option.split;
  variables.processors = option.usable_processors;
  return static_cast<double>(option.variant->nanoseconds(variables));
}

const Option& fastest(const std::vector<Option>& options, const Variables& shape, int64_t m) {
  const Option* best = nullptr;
  double least = 0;
  for (const Option& option : options) {
    if (const double time = modelled(option, shape, m); !best || time < least) {
      best = &option;
      least = time;
    }
  }
  return *best;
}

}  // namespace

const Family& find_family(const Pack& pack, const Device& device, const precast_weight_desc& desc) {
  const std::string activation = dtype_name(desc.activation);
  std::set<std::string> architectures, formats;
  const Family* best = nullptr;
  for (const Family& family : pack.families) {
    architectures.insert(family.architecture);
    if (!runs_on(family, device)) continue;
    formats.insert(format_name(family.weight, family.group_size) + "_" + family.activation);
    const bool serves = family.weight == desc.dtype && family.group_size == desc.group_size &&
                        family.activation == activation;
    const auto fit = [](const Family& f) { return std::pair(f.exact, f.capability); };
    if (serves && (!best || fit(family) > fit(*best))) best = &family;
  }
  if (formats.empty()) {
    fail(PRECAST_UNSUPPORTED_ERROR, "there are no kernels for cuda:", device.ordinal, " (",
         device.name, ", sm_", device.capability, "), only for ", listed(architectures), ": ",
         device.capability < 80
             ? "use a GPU of sm_80 (Ampere) or later"
             : "build a wheel from a catalog whose `architectures` has this GPU's");
  }
  if (!best) {
    fail(PRECAST_UNSUPPORTED_ERROR, "there are no kernels for ",
         format_name(desc.dtype, desc.group_size), " weights with ", activation, " on ",
         device.name, ", only for ", listed(formats),
         ": use one of those, or build a wheel from a catalog whose `formats` has this one");
  }
  return *best;
}

std::vector<Choice> choose(const std::vector<Option>& options, const Family& family,
                           const Device& device, int64_t k, const Variables& shape) {
  const auto records = usable_records(options, family, device, shape.N, k);
  const std::set<int64_t> limits = bucket_limits(records);
  std::vector<Choice> choices;
  // Downwards: what serves a larger M is at least as fast here, which rules out cliffs.
  for (auto m = limits.rbegin(); m != limits.rend(); ++m) {
    if (const auto tuned = records.find(*m); tuned != records.end()) {
      choices.push_back({*m, *find_option(options, *tuned->second), tuned->second});
      continue;
    }
    Choice choice{*m, fastest(options, shape, *m), nullptr};
    if (!choices.empty()) {
      const Choice& above = choices.back();
      const double margin = above.record ? kMarginOverMeasured : kMarginOverModelled;
      if (modelled(above.option, shape, *m) <= modelled(choice.option, shape, *m) * margin) {
        const int64_t tokens = above.option.variant->tokens;
        const bool same_tiles = (*m - 1) / tokens == (above.largest_m - 1) / tokens;
        choice = {*m, above.option, same_tiles ? above.record : nullptr};
      }
    }
    choices.push_back(choice);
  }
  return {choices.rbegin(), choices.rend()};
}

std::vector<Option> with_one_arithmetic(const std::vector<Option>& options,
                                        const Variables& shape) {
  std::map<std::pair<std::string, int64_t>, std::vector<Option>> sets;
  for (const Option& option : options) {
    sets[{option.variant->arithmetic, option.split}].push_back(option);
  }
  const std::vector<Option>* best = nullptr;
  double least_product = 0;
  for (const auto& [arithmetic, set] : sets) {
    double product = 1;
    for (const int64_t m : {1, 16, 64, 256, 1024, 4096}) {
      product *= modelled(fastest(set, shape, m), shape, m);
    }
    if (!best || product < least_product) {
      best = &set;
      least_product = product;
    }
  }
  return *best;
}

const char* origin(const Choice& choice, const Device& device) {
  if (!choice.record) return "modelled";
  return choice.record->current && choice.record->gpu == device.name ? "measured" : "inherited";
}

}  // namespace precast
