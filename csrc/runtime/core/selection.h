// The one selector. It fills a table that says which options serve each range of a call's sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/device.h"

namespace precast {

// A value for each size that changes between calls.
using Point = std::vector<int64_t>;

// A record, as the selector sees it.
struct Winner {
  Point at;
  size_t option;
  size_t record;  // the caller's own number for it
};

// What the selector asks about the options, which it knows only by their numbers.
class Options {
 public:
  virtual size_t count() const = 0;
  // The modelled time, or nothing if the option cannot run there.
  virtual std::optional<double> cost(size_t option, const Point& at) const = 0;
  // Whether no call that finds the option in the table will need another.
  virtual bool always_fits(size_t option) const = 0;
  // Whether a measurement at one point says what the option takes at the other.
  virtual bool does_same_work(size_t option, const Point& one, const Point& other) const = 0;

 protected:
  ~Options() = default;
};

struct Choice {
  size_t option;
  std::optional<size_t> record;  // nothing where the model chose
};

class Selection {
 public:
  Selection() = default;
  explicit Selection(const Choice& only) : cells_{{only}} {}

  // `limits` has, for each size, the ascending upper ends of its ranges. The last range has no end.
  // A winner serves the points within a factor of `reach`, and of equally near ones the first does.
  Selection(std::vector<std::vector<int64_t>> limits, const Options& options,
            const std::vector<Winner>& winners, double reach);

  // A call takes the first of these that fits it. `sizes` is like a Point.
  const std::vector<Choice>& ranking(const int64_t* sizes) const;

  // The rankings of all ranges.
  const std::vector<std::vector<Choice>>& cells() const { return cells_; }

 private:
  Point point_of(size_t cell) const;

  std::vector<std::vector<int64_t>> limits_;
  std::vector<std::vector<Choice>> cells_;  // The last size changes fastest.
};

// "measured", or else "inherited", for a record of the very sizes of a call.
const char* origin_of_record(const std::string& its_device, bool is_current,
                             const DeviceFacts& device);

// For when the only kernels that could run `what` have failed in `precast tune`.
[[noreturn]] void refuse_failed(const std::string& what, const DeviceFacts& device);

}  // namespace precast
