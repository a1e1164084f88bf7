// A routine's variant, bound to one case. A call passes only addresses and a stream.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "private_api.h"

namespace precast::python {

// Kernels of the routine's own.
class Sequence {
 public:
  // A precast_private_launch: the kernel, the values, and whether it is dependent.
  using Launch = std::tuple<size_t, std::vector<std::pair<int64_t, int64_t>>, bool>;

  Sequence(const precast_pack* pack, int device, size_t address_count,
           const std::vector<Launch>& launches);

  void run(const std::vector<int64_t>& addresses, uintptr_t stream) const;

 private:
  std::unique_ptr<precast_private_sequence, void (*)(precast_private_sequence*)> handle_{
      nullptr, precast_private_sequence_destroy};
};

// A dense matmul's plan, which must outlive this, on contiguous 16-bit operands.
class Product {
 public:
  // `sizes` are M, N and K. `operand_kind` is 0 for none, 1 for a residual and 2 for a gate.
  Product(const precast_plan* plan, std::array<int64_t, 3> sizes, int32_t dtype, int64_t epilogue,
          int operand_kind, int64_t bias_offset);

  size_t scratch_bytes() const { return scratch_bytes_; }

  // The addresses of y, x, the prepared weight, any operand, the bias and the scratch. The bias
  // only says, by not being 0, that there is one: it is read `bias_offset` into the weight.
  void run(const std::vector<int64_t>& addresses, uintptr_t stream) const;

 private:
  struct Rows {
    std::array<int64_t, 2> shape, strides;
  };
  precast_tensor matrix(int64_t address, const Rows& rows) const;

  const precast_plan* plan_;
  Rows x_, y_;
  int32_t dtype_;
  int64_t epilogue_;
  int operand_kind_;
  int64_t bias_offset_;
  size_t scratch_bytes_ = 0;
};

void define_routines(pybind11::module_& module);

}  // namespace precast::python
