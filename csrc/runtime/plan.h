// One kind of weight on one GPU. A plan never changes once made, so threads can share it.
#pragma once

#include <optional>

#include "private_api.h"
#include "selection.h"
#include "tensor.h"

namespace precast {

struct Pin {
  std::string schedule;
  int64_t split;
};

class Plan {
 public:
  Plan(std::shared_ptr<const Pack> pack, const precast_weight_desc& desc,
       const std::optional<Pin>& pin);

  int64_t prepared_bytes() const { return prepared_bytes_; }
  void prepare(const precast_prepare_args& args) const;
  int64_t workspace_bytes(const precast_tensor& x) const;
  void matmul(const precast_matmul_args& args) const;

  precast_private_choice explain(int64_t m) const;
  void compare(const precast_private_comparison& comparison, CUstream stream) const;

 private:
  std::vector<Option> load_options(const std::optional<Pin>& pin) const;
  const Choice& choice(int64_t m) const;
  int64_t workspace_bytes(const Rows& x) const;
  void check_output(const precast_matmul_args& args, const Rows& x, const Rows& y) const;
  void gather(const Rows& x, int64_t workspace, CUstream stream) const;

  std::shared_ptr<const Pack> pack_;
  const Device& device_;
  const Family& family_;
  int32_t activation_;
  Variables weight_;  // the portable weight's sizes
  Variables padded_;  // the sizes that the matmul kernels see
  int64_t prepared_bytes_;
  std::vector<LoadedKernel> preparation_;
  std::optional<LoadedKernel> gather_;
  std::vector<Choice> choices_;
};

}  // namespace precast
