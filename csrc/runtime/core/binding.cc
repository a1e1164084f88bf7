#include "core/binding.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

namespace precast {
namespace {

constexpr double kReach = 2;  // A record serves the sizes that are within this factor of its own.
constexpr int kLargestExponent = 20;
constexpr double kMostCells = 512;

using Limits = std::vector<std::vector<int64_t>>;

// Powers of two, as many as the table has room for, and the records' sizes if they fit too.
Limits range_limits(const Interface& interface, const std::vector<const Record*>& records) {
  const size_t open_count = interface.open_sizes.size();
  const auto powers = [](int step) { return kLargestExponent / step + 1; };
  int step = 1;
  while (std::pow(powers(step), open_count) > kMostCells) ++step;

  Limits plain, tuned;
  double tuned_cells = 1;
  for (size_t slot = 0; slot < interface.signature.sizes.size(); ++slot) {
    if (!interface.signature.sizes[slot].varies) continue;
    std::set<int64_t> ends;
    if (interface.is_settled(slot)) ends.insert(interface.settled[slot]);
    for (int index = 0; !interface.is_settled(slot) && index < powers(step); ++index) {
      ends.insert(int64_t{1} << (index * step));
    }
    plain.emplace_back(ends.begin(), ends.end());
    for (const Record* record : records) {
      if (!interface.is_settled(slot)) ends.insert(record->sizes[slot]);
    }
    tuned.emplace_back(ends.begin(), ends.end());
    tuned_cells *= static_cast<double>(ends.size());
  }
  return open_count == 1 || tuned_cells <= 2 * kMostCells ? tuned : plain;
}

// Writes the sizes that vary, and returns how many there are.
template <typename Sizes>
size_t varying_sizes(const Signature& signature, const Sizes& sizes, int64_t* point) {
  size_t count = 0;
  for (size_t slot = 0; slot < signature.sizes.size(); ++slot) {
    if (signature.sizes[slot].varies) point[count++] = sizes[slot];
  }
  return count;
}

}  // namespace

// The usable variants, as the selector sees them.
class Binding::Variants final : public Options {
 public:
  explicit Variants(const Binding& binding) : binding_(binding) {}

  size_t count() const override { return binding_.usable_.size(); }
  bool always_fits(size_t option) const override { return binding_.always_fits_[option]; }
  bool does_same_work(size_t, const Point&, const Point&) const override { return false; }

  std::optional<double> cost(size_t option, const Point& at) const override try {
    const Variant& variant = binding_.variants_[binding_.usable_[option]];
    const std::vector<Size>& sizes = binding_.row_.signature.sizes;
    Values values = binding_.interface_.settled;
    for (size_t slot = 0, axis = 0; slot < sizes.size(); ++slot) {
      if (sizes[slot].varies) values[slot] = at[axis++];
    }
    // What depends on a call's scalars, strides or addresses is left to the call.
    const size_t last_known = binding_.row_.signature.processors_slot();
    const bool is_known = variant.unfit.reads_only([&](size_t slot) { return slot <= last_known; });
    if (is_known && variant.unfit(values) != 0) return std::nullopt;
    return static_cast<double>(variant.cost(values));
  } catch (const Error& /*overflow*/) {
    return std::nullopt;
  }

 private:
  const Binding& binding_;
};

Binding::Binding(const std::shared_ptr<const Pack>& pack, const Operator& row, const Device& device,
                 const GivenSizes& sizes, const BindingOptions& options,
                 const MatmulLoader& load_matmul)
    : row_(row),
      variants_(row.variants()),
      device_(device),
      tuned_(options.tuned),
      failed_(options.failed),
      interface_(row.signature, sizes, device.processors, options.is_flat) {
  const Device::Guard guard(device);
  std::vector<size_t> usable = usable_variants(options);
  while (true) {
    select(usable);
    const std::optional<size_t> too_large = load_selected(pack, load_matmul);
    if (!too_large) break;
    usable.erase(usable.begin() + *too_large);
  }
  take_prepared_operands();
}

// Whether it fits either every call or none.
bool Binding::is_settled(const Variant& variant) const {
  const Signature& signature = row_.signature;
  const auto is_settled = [&](size_t slot) { return interface_.is_settled(slot); };
  const auto is_strided = [](const Operand& operand) { return operand.is_strided; };
  return interface_.open_sizes.empty() && signature.scalars.empty() &&
         std::none_of(signature.operands.begin(), signature.operands.end(), is_strided) &&
         variant.unfit.reads_only(is_settled);
}

std::vector<size_t> Binding::usable_variants(const BindingOptions& options) const {
  const auto is_settled_slot = [&](size_t slot) { return interface_.is_settled(slot); };
  std::vector<size_t> allowed, usable;
  for (size_t index = 0; index < variants_.size(); ++index) {
    const Variant& variant = variants_[index];
    if (options.pinned && index != *options.pinned) continue;
    if (!variant.prepared.empty() && !(options.offers_prepared && is_settled(variant))) continue;
    if (variant.prepared.empty() && options.needs_prepared) continue;
    allowed.push_back(index);
    const bool never_fits =
        is_settled(variant)
            ? !why_unfit(variant, interface_.settled, device_).empty()
            : variant.unfit.reads_only(is_settled_slot) && variant.unfit(interface_.settled) != 0;
    if (!never_fits) usable.push_back(index);
  }
  if (allowed.empty() && !variants_.empty()) {
    fail(PRECAST_UNSUPPORTED_ERROR, "every kernel of ", row_.signature.name,
         " needs a prepared weight: use precast.matmul, or build it with more `sources`");
  }
  if (usable.empty()) refuse(allowed, interface_.settled, false);
  const auto has_failed = [&](size_t index) { return failed_.count(index); };
  usable.erase(std::remove_if(usable.begin(), usable.end(), has_failed), usable.end());
  if (usable.empty()) refuse_failed(interface_.describe(interface_.settled, false), device_);
  return usable;
}

const Record& Binding::record(size_t number) const {
  return number < row_.records.size() ? row_.records[number] : tuned_[number - row_.records.size()];
}

// Those with the binding's fixed sizes. The tuned ones come first, then the others of this model of
// device, and then those of as many SMs.
std::vector<size_t> Binding::serving_records() const {
  std::vector<size_t> numbers;
  for (size_t number = 0; number < row_.records.size() + tuned_.size(); ++number) {
    const std::vector<int64_t>& sizes = record(number).sizes;
    bool has_sizes = true;
    for (size_t slot = 0; slot < sizes.size(); ++slot) {
      if (!row_.signature.sizes[slot].varies && sizes[slot] != interface_.settled[slot])
        has_sizes = false;
    }
    if (has_sizes) numbers.push_back(number);
  }
  const auto foreignness = [&](size_t number) {
    return std::tuple(number < row_.records.size(), record(number).device != device_.name,
                      record(number).processors != device_.processors);
  };
  std::stable_sort(numbers.begin(), numbers.end(), [&](size_t left, size_t right) {
    return foreignness(left) < foreignness(right);
  });
  return numbers;
}

void Binding::select(const std::vector<size_t>& usable) {
  usable_ = usable;
  always_fits_.clear();
  for (const size_t index : usable) always_fits_.push_back(is_settled(variants_[index]));

  std::vector<const Record*> records;
  std::vector<Winner> winners;
  for (const size_t number : serving_records()) {
    const Record* const winner = records.emplace_back(&record(number));
    const auto option = std::find(usable.begin(), usable.end(), winner->variant);
    if (option == usable.end()) continue;
    Point at(kMaxSizes);
    at.resize(varying_sizes(row_.signature, winner->sizes, at.data()));
    winners.push_back({at, static_cast<size_t>(option - usable.begin()), number});
  }
  selection_ = Selection(range_limits(interface_, records), Variants(*this), winners, kReach);
}

// Returns an option that turns out to be beyond the device, if there is another to take its place.
std::optional<size_t> Binding::load_selected(const std::shared_ptr<const Pack>& pack,
                                             const MatmulLoader& load_matmul) {
  loaded_.clear();
  loaded_.resize(usable_.size());
  for (const std::vector<Choice>& ranking : selection_.cells()) {
    for (const Choice& choice : ranking) {
      if (loaded_[choice.option]) continue;
      try {
        loaded_[choice.option] = std::make_unique<LoadedVariant>(
            pack, variants_[usable_[choice.option]], device_, interface_.settled, load_matmul);
      } catch (const Error& error) {
        if (error.status != PRECAST_UNSUPPORTED_ERROR || usable_.size() == 1) throw;
        return choice.option;
      }
    }
  }
  return std::nullopt;
}

// Such a variant always fits, so if it is ranked first, no call runs another.
void Binding::take_prepared_operands() {
  const size_t first = selection_.cells().front().front().option;
  preparing_step_ = loaded_[first]->preparing_step();
  if (!preparing_step_) return;
  interface_.settled[row_.signature.prepared_bytes_slot()] = preparing_step_->prepared_bytes();
  for (const Operand& replacement : variants_[usable_[first]].prepared) {
    for (Operand& operand : interface_.operands) {
      if (operand.name == replacement.name) operand = replacement;
    }
  }
}

const Choice& Binding::choose(const Values& values) const {
  int64_t point[kMaxSizes];
  varying_sizes(row_.signature, values, point);
  for (const Choice& choice : selection_.ranking(point)) {
    const Variant& variant = variants_[usable_[choice.option]];
    if (!variant.prepared.empty() && !preparing_step_) continue;
    if (always_fits_[choice.option] || why_unfit(variant, values, device_).empty()) return choice;
  }
  for (const size_t index : failed_) {
    if (variants_[index].unfit(values) != 0) continue;
    refuse_failed(interface_.describe(values, true), device_);
  }
  refuse(usable_, values, true);
}

void Binding::refuse(const std::vector<size_t>& variants, const Values& values,
                     bool is_call) const {
  const std::string what = interface_.describe(values, is_call);
  std::set<std::string> needs;
  for (const size_t index : variants) {
    const Variant& variant = variants_[index];
    if (variant.unfit(values) == 0) {
      fail(PRECAST_UNSUPPORTED_ERROR, "no kernel of ", what, " can run on ", device_.name, ": ",
           why_unfit(variant, values, device_));
    }
    if (!variant.needs.empty()) needs.insert("`" + variant.needs + "`");
  }
  if (!needs.empty()) {
    fail(PRECAST_INPUT_ERROR, "no kernel of ", what, " fits the call: it must meet ",
         needs.size() > 1 ? "one of " : "", listed(needs));
  }
  fail(PRECAST_UNSUPPORTED_ERROR, "no kernel of ", what,
       " fits these sizes: add them to its catalog's cases, and build the pack again");
}

Binding::Decision Binding::decide(const Values& values) const {
  const Choice& choice = choose(values);
  Decision decision{usable_[choice.option], "modelled", choice.record,
                    loaded_[choice.option]->workspace_bytes(values)};
  if (!choice.record) return decision;
  const Record& winner = record(*choice.record);
  const bool has_its_sizes = std::equal(winner.sizes.begin(), winner.sizes.end(), values.begin());
  decision.origin = origin_of_record(winner.device, winner.is_current && has_its_sizes, device_);
  return decision;
}

Binding::Decision Binding::decide(const Call& call) const { return decide(call.values); }

Binding::Decision Binding::decide() const { return decide(interface_.settled); }

void Binding::run(const precast_operator_args& args) const {
  Call call(interface_, args, Call::Purpose::kRun);
  if (call.is_empty) return;
  const LoadedVariant& variant = *loaded_[choose(call.values).option];
  const int64_t workspace_bytes = variant.workspace_bytes(call.values);
  call.use_workspace(workspace_bytes);
  const Device::Guard guard(device_);
  variant.run(call.values, address_of(args.workspace), workspace_bytes, args.stream);
}

void Binding::run_and_wait(const precast_operator_args& args, bool checks_overlaps) const {
  Call call(interface_, args, checks_overlaps ? Call::Purpose::kRun : Call::Purpose::kRunUnchecked);
  if (call.is_empty) return;
  const LoadedVariant& variant = *loaded_[choose(call.values).option];
  const int64_t bytes = variant.workspace_bytes(call.values);
  const struct Workspace {
    const Device& device;
    int64_t address;
    ~Workspace() { device.free(address); }
  } workspace{device_, device_.allocate(bytes)};
  call.values[row_.signature.scratch_slot()] = workspace.address;
  variant.run(call.values, workspace.address, bytes, args.stream);
}

}  // namespace precast
