#include "matmul/plan.h"

#include <algorithm>

#include "core/error.h"

namespace precast {
namespace {

constexpr int64_t kRowsPerLaunch = 1 << 18;  // a grid holds at most 65535 tiles of tokens
// After staging more rows, early blocks would land wherever an SM came free. Neighbouring SMs would
// then want different operands from L2, which can cost half of the product's time.
constexpr int64_t kMostRowsOverlapped = 64;

}  // namespace

Plan::Plan(std::shared_ptr<const Pack> pack, const Device& device, const precast_weight_desc& desc,
           const std::optional<Pin>& pin, const Tuning& tuning)
    : pack_(std::move(pack)), device_(device), layer_(desc, resolve(*pack_, device_, desc)) {
  product_.N = layer_.n;
  product_.K = layer_.width;
  product_.processors = device_.processors;
  product_.dependent = (desc.options & PRECAST_DEPENDENT_LAUNCH) && device_.has_dependent_launch;

  const Device::Guard guard(device_);
  preparation_.emplace(pack_, layer_, device_);
  staging_.emplace(pack_, layer_, device_);
  options_ = load_options(pin);
  leave_out(tuning.failed);
  if (desc.options & PRECAST_BATCH_INVARIANT) {
    options_ = with_one_arithmetic(options_, layer_.family, product_);
  }
  records_ = find_records(tuning.winners);
  selection_ = pin ? Selection(Choice{0, std::nullopt})
                   : select_options(options_, layer_.family, records_, device_, product_);
}

void Plan::leave_out(const std::set<std::string>& failed) {
  const auto has_failed = [&](const Option& option) { return failed.count(option.schedule->name); };
  options_.erase(std::remove_if(options_.begin(), options_.end(), has_failed), options_.end());
  if (options_.empty()) refuse_failed("this weight", device_);
}

std::vector<FamilyRecord> Plan::find_records(
    const std::vector<precast_private_option>& tuned) const {
  const int64_t n = layer_.n, k = layer_.ordered ? layer_.positions : layer_.k;
  std::vector<FamilyRecord> records;
  for (const auto& [m, name, split] : tuned) {
    for (const Schedule& schedule : layer_.family.schedules) {
      if (schedule.name != name) continue;
      records.push_back({device_.name, device_.processors, n, k, m, &schedule, split, true});
    }
  }
  for (const FamilyRecord& record : layer_.family.records) {
    if (record.n == n && record.k == k) records.push_back(record);
  }
  return records;
}

// Everything is loaded now, so that no later call waits for the driver or breaks a capture.
std::vector<Option> Plan::load_options(const std::optional<Pin>& pin) const {
  const auto& schedules = layer_.family.schedules;
  const auto is_pinned = [&](const Schedule& schedule) { return schedule.name == pin->schedule; };
  if (pin && std::none_of(schedules.begin(), schedules.end(), is_pinned)) {
    fail(PRECAST_UNSUPPORTED_ERROR, "the pack lacks the schedule ", pin->schedule,
         " for this weight: pin one that it has");
  }
  std::vector<Option> options;
  for (const Schedule& schedule : schedules) {
    if (pin && !is_pinned(schedule)) continue;
    const Kernel& row = *schedule.kernel;
    if (row.shared_bytes(Slots(row.scope).values(product_)) > device_.shared_bytes) continue;
    const LoadedKernel kernel(pack_, row, device_);
    if (product_.dependent) kernel.leave_room();
    for (int64_t split = 1; split <= schedule.max_split; ++split) {
      if (pin && pin->split != split) continue;
      const int64_t usable = kernel.usable_processors(split);
      if (usable > 0) options.push_back({&schedule, kernel, split, usable});
    }
  }
  if (options.empty()) {
    fail(PRECAST_UNSUPPORTED_ERROR,
         pin ? "the schedule " + pin->schedule + " cannot run" : "no schedule fits", " on ",
         device_.name, ", which has ", device_.shared_bytes,
         " bytes of shared memory for a block: build the pack for this GPU's architecture");
  }
  return options;
}

void Plan::prepare(const precast_prepare_args& args) const {
  const Device::Guard guard(device_);
  preparation_->run(args);
}

int64_t Plan::workspace_bytes(const precast_tensor& x) const {
  return staging_->workspace_bytes(read_x(layer_, x));
}

void Plan::matmul(const precast_matmul_args& args) const {
  const Operands operands(layer_, args);
  const int64_t m = operands.x.count;
  if (!m) return;

  void* const stream = args.stream;
  const Device::Guard guard(device_);
  const Staged x = staging_->stage(operands, address_of(args.prepared), stream);
  const Option& option = options_[choice(m).option];
  Variables variables = product_;
  variables.split = option.split;
  if (x.is_under_way && m <= kMostRowsOverlapped) {
    variables.dependent = device_.has_dependent_launch;
  }
  variables.weight = address_of(args.prepared);
  variables.x_stride = x.stride;
  variables.x_scale_stride = x.scales.stride;
  variables.x_scale_group_stride = x.scales.group_stride;
  variables.y_stride = operands.y.stride();
  variables.y_dtype = operands.y.dtype;
  variables.bias = operands.bias.address;
  variables.bias_stride = operands.bias.stride;
  variables.bias_dtype = operands.bias.dtype;
  variables.epilogue = args.epilogue;
  variables.operand_kind = operands.operand.kind;
  variables.operand_stride = operands.operand.stride;
  for (int64_t row = 0; row < m; row += variables.M) {
    variables.M = std::min(m - row, kRowsPerLaunch);
    variables.x = x.address + row * x.stride;
    variables.x_scale = x.scales.address + row * x.scales.stride;
    variables.y = operands.y.address + row * variables.y_stride;
    variables.operand = operands.operand.address + row * variables.operand_stride;
    option.kernel.launch(variables, stream);
  }
}

precast_private_choice Plan::explain(int64_t m) const {
  const Choice& chosen = choice(m);
  const Option& option = options_[chosen.option];
  const Schedule& schedule = *option.schedule;
  precast_private_choice facts{schedule.kernel->name.c_str(),
                               schedule.name.c_str(),
                               layer_.family.architecture.name.c_str(),
                               "modelled",
                               "",
                               0,
                               option.split};
  const FamilyRecord* record = chosen.record ? &records_[*chosen.record] : nullptr;
  if (record && has_same_tiles(schedule, m, record->m)) {
    facts.origin = origin_of_record(record->device, record->is_current, device_);
    facts.tuned_gpu = record->device.c_str();
    facts.tuned_m = record->m;
  }
  return facts;
}

std::pair<precast_private_option, double> Plan::estimate(size_t number, int64_t m) const {
  const Option& option = options_.at(number);
  return {{m, option.schedule->name.c_str(), option.split},
          modelled_nanoseconds(option, layer_.family, product_, m)};
}

void Plan::compare(const precast_private_comparison& comparison, void* stream) const {
  Variables variables = layer_.variables();
  variables.M = comparison.m;
  variables.y = comparison.y;
  variables.bounds = comparison.bounds;
  variables.m_period = comparison.m_period;
  variables.n_period = comparison.n_period;
  variables.report = comparison.report;
  const Device::Guard guard(device_);
  LoadedKernel(pack_, *layer_.family.compare, device_).launch(variables, stream);
}

}  // namespace precast
