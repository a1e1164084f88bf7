#include "selection.h"

#include <map>
#include <set>

namespace precast {
namespace {

constexpr int64_t kLargestModelledM = 16384;
// The gain that the model must promise before it replaces the choice at the next larger M.
constexpr double kMarginOverMeasured = 1.08, kMarginOverModelled = 1.02;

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
