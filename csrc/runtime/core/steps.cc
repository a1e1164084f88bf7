#include "core/steps.h"

#include <algorithm>

#include "core/address.h"
#include "core/interface.h"

namespace precast {
namespace {

constexpr int64_t kLittleSharedMemory = 48 * 1024;  // A kernel with no more may rely on L1.

void evaluate(const Step& step, const Values& values, Values& results) {
  for (size_t slot = 0; slot < step.values.size(); ++slot)
    results[slot] = step.values[slot](values);
}

bool asks_for_shared_memory(const Kernel& kernel) {
  const bool is_constant = kernel.shared_bytes.reads_only([](size_t) { return false; });
  return is_constant && kernel.shared_bytes(Values{}) > kLittleSharedMemory;
}

class Launch final : public LoadedStep {
 public:
  Launch(const std::shared_ptr<const Pack>& pack, const Step& step, const Device& device)
      : step_(step),
        function_(device.load(pack, *step.kernel)),
        may_start_early_(device.has_dependent_launch) {
    if (may_start_early_ && !step.is_spread && asks_for_shared_memory(*step.kernel)) function_.leave_room();
  }

  void run(const Values& values, int64_t, int64_t, void* stream) const override {
    Values own;
    evaluate(step_, values, own);
    function_.launch(own, start(values), stream);
  }

 private:
  Start start(const Values& values) const {
    if (!may_start_early_ || step_.dependent(values) == 0) return Start::kAfterPrevious;
    return step_.is_spread ? Start::kEarlySpread : Start::kEarly;
  }

  const Step& step_;
  const Function& function_;
  bool may_start_early_;
};

}  // namespace

std::string why_unfit(const Variant& variant, const Values& values, const Device& device) try {
  if (variant.unfit(values) != 0) return "it is for other sizes";
  for (const Step& step : variant.steps) {
    if (!step.kernel) continue;
    Values own;
    evaluate(step, values, own);
    if (std::string obstacle = device.obstacle(*step.kernel, own); !obstacle.empty())
      return obstacle;
  }
  return {};
} catch (const Error& overflow) {
  return overflow.what();
}

LoadedVariant::LoadedVariant(const std::shared_ptr<const Pack>& pack, const Variant& variant,
                             const Device& device, const Values& settled,
                             const MatmulLoader& load_matmul)
    : variant_(variant) {
  for (const Step& step : variant.steps) {
    if (step.kernel) {
      steps_.push_back(std::make_unique<Launch>(pack, step, device));
    } else {
      steps_.push_back(load_matmul(step, settled));
    }
  }
}

int64_t LoadedVariant::scratch_bytes(const Values& values) const {
  const int64_t bytes = variant_.scratch(values);
  if (bytes < 0 || bytes > kLargestSize) {
    fail(PRECAST_INPUT_ERROR, variant_.name, " would need ", bytes,
         " bytes of scratch: check the call's sizes and scalars");
  }
  return bytes;
}

int64_t LoadedVariant::workspace_bytes(const Values& values) const {
  int64_t further = 0;
  for (const auto& step : steps_) further = std::max(further, step->workspace_bytes(values));
  return further ? round_up(scratch_bytes(values), kAlignment) + further : scratch_bytes(values);
}

void LoadedVariant::run(const Values& values, int64_t workspace, int64_t workspace_bytes,
                        void* stream) const {
  const int64_t taken = std::min(round_up(scratch_bytes(values), kAlignment), workspace_bytes);
  for (const auto& step : steps_)
    step->run(values, workspace + taken, workspace_bytes - taken, stream);
}

const LoadedStep* LoadedVariant::preparing_step() const {
  for (const auto& step : steps_) {
    if (step->prepared_bytes() > 0) return step.get();
  }
  return nullptr;
}

}  // namespace precast
