#include "matmul/choices.h"

#include <algorithm>
#include <map>
#include <set>

namespace precast {
namespace {

constexpr int64_t kLargestModelledM = 16384;
constexpr double kReach = 1;  // The model is fitted, so it chooses between the records.

class Model final : public Options {
 public:
  Model(const std::vector<Option>& options, const Family& family, const Variables& shape)
      : options_(options), slots_(family.scope), variables_(shape) {}

  size_t count() const override { return options_.size(); }
  bool always_fits(size_t) const override { return true; }

  std::optional<double> cost(size_t number, const Point& at) const override {
    const Option& option = options_[number];
    variables_.M = at.front();
    variables_.split = option.split;
    variables_.processors = option.usable_processors;
    return static_cast<double>(option.schedule->nanoseconds(slots_.values(variables_)));
  }

  bool does_same_work(size_t number, const Point& one, const Point& other) const override {
    return has_same_tiles(*options_[number].schedule, one.front(), other.front());
  }

  double least_cost(int64_t m) const {
    double least = *cost(0, {m});
    for (size_t number = 1; number < count(); ++number) least = std::min(least, *cost(number, {m}));
    return least;
  }

 private:
  const std::vector<Option>& options_;
  const Slots slots_;
  mutable Variables variables_;
};

// This model's come first. Another card's are inherited only if it has as many SMs to fill.
std::vector<Winner> usable_winners(const std::vector<Option>& options,
                                   const std::vector<FamilyRecord>& records,
                                   const DeviceFacts& device) {
  std::vector<Winner> winners;
  for (size_t number = 0; number < records.size(); ++number) {
    const FamilyRecord& record = records[number];
    if (record.processors != device.processors) continue;
    const auto option = std::find_if(options.begin(), options.end(), [&](const Option& item) {
      return item.schedule == record.schedule && item.split == record.split;
    });
    if (option == options.end()) continue;
    winners.push_back({{record.m}, static_cast<size_t>(option - options.begin()), number});
  }
  std::stable_partition(winners.begin(), winners.end(), [&](const Winner& winner) {
    return records[winner.record].device == device.name;
  });
  return winners;
}

// Tiles have multiples of 8 tokens, and small ones matter only while M is small.
std::vector<int64_t> range_limits(const std::vector<Winner>& winners) {
  std::set<int64_t> limits;
  const auto width = [](int64_t m) { return m < 64 ? 8 : m < 512 ? 32 : m < 4096 ? 128 : 1024; };
  for (int64_t m = 8; m <= kLargestModelledM; m += width(m)) limits.insert(m);
  for (const Winner& winner : winners) limits.insert(winner.at.front());
  return {limits.begin(), limits.end()};
}

}  // namespace

std::vector<Option> with_one_arithmetic(const std::vector<Option>& options, const Family& family,
                                        const Variables& shape) {
  std::map<std::pair<std::string, int64_t>, std::vector<Option>> sets;
  for (const Option& option : options) {
    sets[{option.schedule->arithmetic, option.split}].push_back(option);
  }
  const std::vector<Option>* best = nullptr;
  double least_product = 0;
  for (const auto& [arithmetic, set] : sets) {
    const Model model(set, family, shape);
    double product = 1;
    for (const int64_t m : {1, 16, 64, 256, 1024, 4096}) product *= model.least_cost(m);
    if (!best || product < least_product) {
      best = &set;
      least_product = product;
    }
  }
  return *best;
}

Selection select_options(const std::vector<Option>& options, const Family& family,
                         const std::vector<FamilyRecord>& records, const DeviceFacts& device,
                         const Variables& shape) {
  const std::vector<Winner> winners = usable_winners(options, records, device);
  return Selection({range_limits(winners)}, Model(options, family, shape), winners, kReach);
}

double modelled_nanoseconds(const Option& option, const Family& family, const Variables& shape,
                            int64_t m) {
  const std::vector<Option> alone{option};
  return Model(alone, family, shape).least_cost(m);
}

}  // namespace precast
