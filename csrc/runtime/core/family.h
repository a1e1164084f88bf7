// A row of a pack's table of families. A family is the matmul's kernels for one prepared layout.
#pragma once

#include "core/kernel.h"

namespace precast {

inline constexpr int64_t kMaxSplit = 8;
inline constexpr size_t kMaxSettings = 16;

// A kind of weight that a family's preparation kernels can lay out.
struct Served {
  std::string weight;
  int64_t group_size, block_rows;
  std::vector<int64_t> settings;
  enum class Zeros { kNone, kInteger, kFloat } zeros = Zeros::kNone;
  bool has_table = false;
  int64_t scale_dtype = 0;  // or 0 if the scales may be float16, bfloat16 or float32
};

struct Schedule {
  const Kernel* kernel;
  std::string name;
  std::string arithmetic;  // with the split, this settles every bit of the result
  int64_t tokens, max_split;
  Expression nanoseconds;
};

// The tuner's winner for one matmul.
struct FamilyRecord {
  std::string device;
  int64_t processors, n, k, m;
  const Schedule* schedule;
  int64_t split;
  bool is_current;  // measured with this very source and compiler
};

struct Family {
  Architecture architecture;
  std::string activation;
  int64_t activation_group_size;
  int64_t x_bits;     // of an element, as the matmul kernels read it
  bool integer_sums;  // whether they can store the int32 sum itself
  int64_t largest_k;
  std::vector<Served> served;
  Scope scope;  // of `prepared_bytes` and of the schedules' times
  Expression prepared_bytes;
  int64_t column_multiple;  // of the x that a kernel reads
  std::vector<const Kernel*> preparation;
  const Kernel* gather;
  const Kernel* quantize;  // may be null
  const Kernel* compare;
  std::vector<Schedule> schedules;
  std::vector<FamilyRecord> records;
};

Family read_family(Reader& in, const std::vector<Kernel>& kernels, uint32_t format_version);

}  // namespace precast
