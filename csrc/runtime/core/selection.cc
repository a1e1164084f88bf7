#include "core/selection.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/error.h"

namespace precast {
namespace {

// The gain that the model must promise before it replaces the choice of the next larger range.
constexpr double kMarginOverMeasured = 1.08, kMarginOverModelled = 1.02;
constexpr double kUnfit = std::numeric_limits<double>::infinity();

// The product of the ratios of their sizes, which is 1 for equal points.
double distance(const Point& one, const Point& other) {
  double product = 1;
  for (size_t axis = 0; axis < one.size(); ++axis) {
    const auto [less, more] = std::minmax(one[axis], other[axis]);
    product *= static_cast<double>(std::max<int64_t>(more, 1)) / std::max<int64_t>(less, 1);
  }
  return product;
}

// The choice of the next larger range, with that range's end.
struct Above {
  Choice choice;
  Point at;
};

// Ranks the options at one point.
class Ranker {
 public:
  Ranker(const Options& options, const Point& at)
      : options_(options), at_(at), is_ranked_(options.count()) {}

  void add_winners(const std::vector<Winner>& winners, double reach) {
    std::vector<std::pair<double, const Winner*>> near;
    for (const Winner& winner : winners) {
      if (const double gap = distance(winner.at, at_); gap <= reach)
        near.emplace_back(gap, &winner);
    }
    std::sort(near.begin(), near.end());  // Addresses keep the winners' order.
    for (const auto& [gap, winner] : near) {
      if (options_.cost(winner->option, at_)) add({winner->option, winner->record});
    }
  }

  // What serves a larger size is at least as fast here, so keeping it rules out cliffs.
  void add_modelled(const std::optional<Above>& above) {
    if (is_complete_ || options_.count() == 0) return;
    std::vector<double> costs;
    for (size_t option = 0; option < options_.count(); ++option) {
      costs.push_back(options_.cost(option, at_).value_or(kUnfit));
    }
    std::vector<size_t> order(costs.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t left, size_t right) { return costs[left] < costs[right]; });
    if (above) {
      const auto& [option, record] = above->choice;
      const double margin = record ? kMarginOverMeasured : kMarginOverModelled;
      if (costs[option] <= costs[order.front()] * margin) {
        add({option, options_.does_same_work(option, at_, above->at) ? record : std::nullopt});
      }
    }
    // One that is unfit at the end of the range may still fit inside it.
    for (const size_t option : order) add({option, std::nullopt});
  }

  std::vector<Choice> ranking;

 private:
  void add(const Choice& choice) {
    if (is_complete_ || is_ranked_[choice.option]) return;
    ranking.push_back(choice);
    is_ranked_[choice.option] = true;
    is_complete_ = options_.always_fits(choice.option);
  }

  const Options& options_;
  const Point& at_;
  std::vector<bool> is_ranked_;
  bool is_complete_ = false;
};

}  // namespace

Selection::Selection(std::vector<std::vector<int64_t>> limits, const Options& options,
                     const std::vector<Winner>& winners, double reach)
    : limits_(std::move(limits)) {
  size_t count = 1;
  for (const std::vector<int64_t>& ends : limits_) count *= ends.size();
  cells_.resize(count);
  const size_t row_length = limits_.empty() ? 1 : limits_.back().size();
  for (size_t cell = count; cell-- > 0;) {
    std::optional<Above> above;
    if ((cell + 1) % row_length != 0 && !cells_[cell + 1].empty()) {
      above = Above{cells_[cell + 1].front(), point_of(cell + 1)};
    }
    const Point at = point_of(cell);
    Ranker ranker(options, at);
    ranker.add_winners(winners, reach);
    ranker.add_modelled(above);
    cells_[cell] = std::move(ranker.ranking);
  }
}

Point Selection::point_of(size_t cell) const {
  Point at(limits_.size());
  for (size_t axis = limits_.size(); axis-- > 0;) {
    at[axis] = limits_[axis][cell % limits_[axis].size()];
    cell /= limits_[axis].size();
  }
  return at;
}

const std::vector<Choice>& Selection::ranking(const int64_t* sizes) const {
  size_t cell = 0;
  for (const std::vector<int64_t>& ends : limits_) {
    const auto range = std::lower_bound(ends.begin(), ends.end() - 1, *sizes++);
    cell = cell * ends.size() + (range - ends.begin());
  }
  return cells_[cell];
}

const char* origin_of_record(const std::string& its_device, bool is_current,
                             const DeviceFacts& device) {
  return is_current && its_device == device.name ? "measured" : "inherited";
}

void refuse_failed(const std::string& what, const DeviceFacts& device) {
  fail(PRECAST_UNSUPPORTED_ERROR, "every kernel for ", what, " has failed in `precast tune` on ",
       device.name, ": run `precast check`. If that passes, run `precast tune --clear`, and ",
       "otherwise report it");
}

}  // namespace precast
