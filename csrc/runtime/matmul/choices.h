// Which of a family's schedules serves each M. The selector decides, from what this tells it.
#pragma once

#include "core/selection.h"
#include "matmul/variables.h"

namespace precast {

// A schedule and a split that can run on the device.
struct Option {
  const Schedule* schedule;
  LoadedKernel kernel;
  int64_t split, usable_processors;
};

// The options that give the same bits, of whichever arithmetic is fastest over small and large M.
// Here and below, `shape` holds N and the padded K.
std::vector<Option> with_one_arithmetic(const std::vector<Option>& options, const Family& family,
                                        const Variables& shape);

// Its choices number the options and the records, which are all of this shape. Of two records
// that suit the device equally, the first counts.
Selection select_options(const std::vector<Option>& options, const Family& family,
                         const std::vector<FamilyRecord>& records, const DeviceFacts& device,
                         const Variables& shape);

double modelled_nanoseconds(const Option& option, const Family& family, const Variables& shape,
                            int64_t m);

// Whether the schedule has the same grid at both.
inline bool has_same_tiles(const Schedule& schedule, int64_t one_m, int64_t other_m) {
  return (one_m - 1) / schedule.tokens == (other_m - 1) / schedule.tokens;
}

}  // namespace precast
