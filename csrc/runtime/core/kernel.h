// A row of a pack's table of kernels: one function of an image, and how it is launched.
#pragma once

#include "core/expression.h"
#include "core/reader.h"

namespace precast {

inline constexpr size_t kMaxArguments = 128;
inline constexpr size_t kMaxTensorMaps = 4;
inline constexpr size_t kMaxTensorRank = 5;

// The devices that some images were compiled for.
struct Architecture {
  std::string name;
  int64_t capability;
  bool is_exact;  // whether the images run on no later device
};

struct Argument {
  enum class Kind { kInt32, kInt64, kTensorMap, kFloat32, kFloat64 } kind;
  Expression value;  // a tensor map's address
  int64_t dtype = 0, swizzle = 0, l2_promotion = 0;
  std::vector<Expression> dims, byte_strides, box;
};

struct Kernel {
  std::string name, symbol;
  std::string_view image;
  uint32_t checksum;
  Scope scope;  // the names in its expressions, to which a launch gives values
  std::array<Expression, 3> block{1, 1, 1}, grid, cluster;
  Expression shared_bytes;
  std::vector<Argument> arguments;
};

Architecture read_architecture(Reader& in);
Kernel read_kernel(Reader& in, std::string_view images, uint32_t format_version);

}  // namespace precast
