// A kernel pack in memory. docs/internals.md describes the file format.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "expression.h"

namespace precast {

inline constexpr size_t kMaxArguments = 48;
inline constexpr size_t kMaxTensorMaps = 4;
inline constexpr size_t kMaxTensorRank = 5;
inline constexpr int64_t kMaxSplit = 8;
inline constexpr size_t kMaxSettings = 16;

struct Argument {
  enum class Kind { kInt32, kInt64, kTensorMap } kind;
  Expression value;  // a tensor map's address
  int64_t dtype = 0, swizzle = 0, l2_promotion = 0;
  std::vector<Expression> dims, byte_strides, box;
};

struct Kernel {
  std::string name, symbol;
  std::string_view cubin;
  uint32_t checksum;
  int64_t threads, shared_bytes;
  std::array<Expression, 3> grid, cluster;
  std::vector<Argument> arguments;
};

// One schedule of a matmul.
struct Variant {
  const Kernel* kernel;
  std::string schedule;
  std::string arithmetic;  // with the split, this settles every bit of the result
  int64_t tokens, max_split;
  Expression nanoseconds;
};

// The tuner's winner for one problem.
struct Record {
  std::string gpu;
  int64_t processors, n, k, m;
  const Variant* variant;
  int64_t split;
  bool current;  // measured with this very source and compiler
};

// A kind of weight that a family's preparation kernels can lay out.
struct Served {
  std::string weight;
  int64_t group_size, block_rows;
  std::vector<int64_t> settings;
};

// The kernels that share one prepared layout, on one architecture.
struct Family {
  std::string architecture;
  int64_t capability;
  bool exact;  // does not run on later minor versions
  std::string activation;
  int64_t activation_group_size;
  int64_t x_bits;     // of an element, as the matmul kernels read it
  bool integer_sums;  // whether they can store the int32 sum itself
  int64_t largest_k;
  std::vector<Served> served;
  Expression prepared_bytes;
  int64_t column_multiple;  // of the x that a kernel reads
  std::vector<const Kernel*> preparation;
  const Kernel* gather;
  const Kernel* quantize;  // may be null
  const Kernel* compare;
  std::vector<Variant> variants;
  std::vector<Record> records;
};

class Pack {
 public:
  static std::shared_ptr<const Pack> built_in();
  static std::shared_ptr<const Pack> from_file(const std::string& path);

  Pack(const Pack&) = delete;
  Pack& operator=(const Pack&) = delete;

  void verify(const Kernel& kernel) const;

  uint32_t checksum = 0;  // of the index, which holds those of the cubins
  std::string description;
  std::vector<Kernel> kernels;
  std::vector<Family> families;

 private:
  Pack() = default;
  void parse(std::string_view bytes);
  [[noreturn]] void damaged(std::string_view what) const;

  std::string label_, remedy_, storage_;
};

}  // namespace precast
