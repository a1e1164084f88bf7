// One kind of weight on one GPU. A plan never changes once made, so threads can share it.
#pragma once

#include <optional>
#include <set>

#include "matmul/choices.h"
#include "matmul/preparation.h"
#include "matmul/staging.h"
#include "private_api.h"

namespace precast {

struct Pin {
  std::string schedule;
  int64_t split;
};

// core/binding.h has the same for other operators.
struct Tuning {
  std::vector<precast_private_option> winners;  // These go before the pack's records.
  std::set<std::string> failed;                 // the schedules that must not be chosen
};

class Plan {
 public:
  // `desc` has been `checked`.
  Plan(std::shared_ptr<const Pack> pack, const Device& device, const precast_weight_desc& desc,
       const std::optional<Pin>& pin, const Tuning& tuning = {});
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  int64_t prepared_bytes() const { return layer_.prepared_bytes; }
  void prepare(const precast_prepare_args& args) const;
  int64_t workspace_bytes(const precast_tensor& x) const;
  void matmul(const precast_matmul_args& args) const;

  precast_private_choice explain(int64_t m) const;
  size_t option_count() const { return options_.size(); }
  std::pair<precast_private_option, double> estimate(size_t option, int64_t m) const;
  void compare(const precast_private_comparison& comparison, void* stream) const;

 private:
  std::vector<Option> load_options(const std::optional<Pin>& pin) const;
  void leave_out(const std::set<std::string>& failed);
  std::vector<FamilyRecord> find_records(const std::vector<precast_private_option>& tuned) const;
  const Choice& choice(int64_t m) const { return selection_.ranking(&m).front(); }

  std::shared_ptr<const Pack> pack_;
  const Device& device_;
  const Layer layer_;
  Variables product_;  // what is the same in every matmul launch
  // Always set: they load kernels, and so are made once the device is current.
  std::optional<Preparation> preparation_;
  std::optional<Staging> staging_;
  std::vector<Option> options_;
  std::vector<FamilyRecord> records_;  // of this shape
  Selection selection_;
};

}  // namespace precast
