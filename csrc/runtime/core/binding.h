// An operator that is bound to a device and to some sizes. It never changes, so threads can share
// it.
#pragma once

#include <set>

#include "core/call.h"
#include "core/selection.h"
#include "core/steps.h"

namespace precast {

struct BindingOptions {
  std::optional<size_t> pinned;  // the one variant to run, for measuring and testing it
  bool offers_prepared = false;  // whether the caller will pass a prepared weight if it is asked to
  bool needs_prepared = false;   // whether it has only a prepared weight
  bool is_flat = false;          // as `Interface` explains
  std::vector<Record> tuned;     // These go before the row's own records.
  std::set<size_t> failed;       // the variants that must not be chosen
};

class Binding {
 public:
  struct Decision {
    size_t variant;
    const char* origin;
    std::optional<size_t> record;  // among the row's records, and then the tuned ones
    int64_t workspace_bytes;
  };

  // Chooses, and loads every kernel that a call may need. The row must outlive this.
  Binding(const std::shared_ptr<const Pack>& pack, const Operator& row, const Device& device,
          const GivenSizes& sizes, const BindingOptions& options, const MatmulLoader& load_matmul);

  const Interface& interface() const { return interface_; }

  // What a call that is not empty would run.
  Decision decide(const Call& call) const;
  // The same for any call, if the binding gave every size.
  Decision decide() const;

  void run(const precast_operator_args& args) const;
  // The same with a workspace of its own, for a device whose launches return when they are done.
  void run_and_wait(const precast_operator_args& args, bool checks_overlaps) const;

  // The step whose prepared weight the calls must pass, or null.
  const LoadedStep* preparing_step() const { return preparing_step_; }

 private:
  class Variants;

  std::vector<size_t> usable_variants(const BindingOptions& options) const;
  void select(const std::vector<size_t>& usable);
  std::optional<size_t> load_selected(const std::shared_ptr<const Pack>& pack,
                                      const MatmulLoader& load_matmul);
  void take_prepared_operands();
  bool is_settled(const Variant& variant) const;
  const Record& record(size_t number) const;
  std::vector<size_t> serving_records() const;
  const Choice& choose(const Values& values) const;
  Decision decide(const Values& values) const;
  [[noreturn]] void refuse(const std::vector<size_t>& variants, const Values& values,
                           bool is_call) const;

  const Operator& row_;
  const std::vector<Variant>& variants_;
  const Device& device_;
  const std::vector<Record> tuned_;
  const std::set<size_t> failed_;
  Interface interface_;
  std::vector<size_t> usable_;     // the variant that each of the selection's options is
  std::vector<bool> always_fits_;  // by option, as is the next
  std::vector<std::unique_ptr<LoadedVariant>> loaded_;
  Selection selection_;
  const LoadedStep* preparing_step_ = nullptr;
};

}  // namespace precast
