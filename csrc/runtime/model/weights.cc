#include "model/weights.h"

#include <algorithm>

namespace precast::model {
namespace {

constexpr int64_t kOnlyAbsolute[] = {0};  // the bases of a call that has only weights

// The laying out of one weight, which several calls may share.
struct Layout {
  const Call* call;
  std::shared_ptr<const Binding> binding;
  Region region;
};

class Loader {
 public:
  Loader(const File& file, const Program& program, const Site& site)
      : file_(file),
        contents_(*file.contents()),
        program_(program),
        device_(site.device),
        binder_(contents_, site, contents_.index.usual_sizes()),
        states_(program.buffers.size()) {}

  Weights load() && {
    choose_layouts();
    count_uses();
    place();
    for (const Call& call : program_.setup) set_up(call);
    for (const Layout& layout : layouts_) lay_out(layout);
    for (size_t buffer = 0; buffer < states_.size(); ++buffer) {
      if (states_[buffer].is_kept) bring(buffer);
    }
    wait();
    for (Region& region : weights_.regions) region.may_be_written = false;
    for (const std::optional<size_t>& layout : layout_of_call_) {
      weights_.laid_out.push_back(layout ? std::optional(layouts_[*layout].region) : std::nullopt);
    }
    return std::move(weights_);
  }

 private:
  struct State {
    bool is_kept = false, is_present = false;
    int64_t uses_left = 0;  // by the setup and the layouts
    std::unique_ptr<Allocation> passing;
  };

  // Only one copy of a weight is kept, so the usual sizes decide its layout for all others.
  void choose_layouts() {
    std::map<std::pair<size_t, std::vector<int64_t>>, size_t> known;
    for (const Call& call : program_.calls) {
      layout_of_call_.emplace_back();
      if (call.prepared.empty()) continue;
      std::shared_ptr<const Binding> binding;
      blaming(contents_, call, [&] { binding = binder_.bind(call, Binder::Weight::kEither); });
      if (!binding->preparing_step()) continue;
      const Argument& weight = call.prepared.front();
      std::vector<int64_t> part = {weight.offset(binder_.sizes)};
      for (const Expression& axis : plain_operand(*binding, weight).shape) {
        part.push_back(axis(binding->interface().settled));
      }
      const auto [found, is_new] = known.try_emplace({weight.buffer, part}, layouts_.size());
      layout_of_call_.back() = found->second;
      if (!is_new) continue;
      const int64_t bytes = binding->preparing_step()->prepared_bytes();
      layouts_.push_back({&call, binding, {Region::kAbsolute, 0, bytes, PRECAST_UINT8}});
    }
  }

  static const Operand& plain_operand(const Binding& binding, const Argument& argument) {
    for (const Operand& operand : binding.interface().signature.operands) {
      if (operand.name == argument.name) return operand;
    }
    throw std::invalid_argument("a call prepares an operand that its operator lacks");
  }

  void count_uses() {
    for (size_t at = 0; at < program_.calls.size(); ++at) {
      const Call& call = program_.calls[at];
      const bool is_prepared = layout_of_call_[at].has_value();
      for (const Argument* argument : arguments_of(call, is_prepared)) {
        if (is_prepared && argument == &call.prepared.front()) continue;
        states_[argument->buffer].is_kept = program_.buffers[argument->buffer].is_weight();
      }
    }
    for (const Call& call : program_.setup) {
      for (const Argument& argument : call.arguments) ++states_[argument.buffer].uses_left;
    }
    for (const Layout& layout : layouts_) ++states_[layout.call->prepared.front().buffer].uses_left;
  }

  // All that is kept shares one allocation, since a GPU rounds each up to a large page.
  void place() {
    weights_.regions.resize(states_.size());
    std::vector<Region*> kept;
    for (size_t at = 0; at < states_.size(); ++at) {
      const Buffer& buffer = program_.buffers[at];
      if (!buffer.is_weight()) continue;
      weights_.regions[at] = {Region::kAbsolute, 0, buffer.bytes(binder_.sizes), buffer.dtype,
                              buffer.place == Buffer::Place::kDerived};
      if (states_[at].is_kept) kept.push_back(&weights_.regions[at]);
    }
    for (Layout& layout : layouts_) kept.push_back(&layout.region);
    for (Region* region : kept) {
      region->offset = weights_.bytes;
      weights_.bytes += round_up(region->bytes, kBufferAlignment);
      require(weights_.bytes <= kLargestSize, "its weights are beyond the limits");
    }
    weights_.memory = std::make_unique<Allocation>(device_, weights_.bytes);
    for (Region* region : kept) region->offset += weights_.memory->address();
  }

  void bring(size_t at) {
    State& state = states_[at];
    if (state.is_present) return;
    state.is_present = true;
    Region& region = weights_.regions[at];
    if (!state.is_kept) {
      state.passing = std::make_unique<Allocation>(device_, region.bytes);
      region.offset = state.passing->address();
    }
    const Buffer& buffer = program_.buffers[at];
    if (buffer.place != Buffer::Place::kConstant) return;
    file_.load(buffer.source, buffer.name, device_, region.offset);
  }

  // The work that used it must be done.
  void release(size_t at) {
    if (--states_[at].uses_left == 0) states_[at].passing.reset();
  }

  void set_up(const Call& call) {
    for (const Argument& argument : call.arguments) bring(argument.buffer);
    blaming(contents_, call, [&] {
      const BoundCall bound(binder_.bind(call, Binder::Weight::kPlain), call, binder_.sizes,
                            weights_.regions, std::nullopt);
      const int64_t bytes = bound.scratch_bytes(kOnlyAbsolute);
      const Allocation scratch(device_, bytes);
      bound.run(device_, kOnlyAbsolute, scratch.address(), bytes, nullptr);
      wait();
    });
    for (const Argument& argument : call.arguments) release(argument.buffer);
  }

  void lay_out(const Layout& layout) {
    const Argument& weight = layout.call->prepared.front();
    const Binding& binding = *layout.binding;
    bring(weight.buffer);
    require(weight.strides.empty(), "a weight to lay out is not contiguous");
    const View source(plain_operand(binding, weight), binding.interface().settled, weight,
                      binder_.sizes, weights_.regions[weight.buffer]);
    binding.preparing_step()->prepare(source.offset, layout.region.offset, nullptr);
    wait();
    release(weight.buffer);
  }

  void wait() const {
    if (device_.ordinal != PRECAST_CPU) static_cast<const Gpu&>(device_).synchronize(nullptr);
  }

  const File& file_;
  const Contents& contents_;
  const Program& program_;
  const Device& device_;
  Binder binder_;
  std::vector<State> states_;  // by buffer
  std::vector<Layout> layouts_;
  std::vector<std::optional<size_t>> layout_of_call_;
  Weights weights_;
};

}  // namespace

Allocation::Allocation(const Device& device, int64_t bytes)
    : device_(device), start_(bytes ? device.allocate(bytes + kBufferAlignment) : 0) {}

Allocation::~Allocation() {
  try {
    const Device::Guard guard(device_);
    if (start_) device_.free(start_);
  } catch (const Error&) {  // A driver that has failed or shut down holds the memory no longer.
  }
}

Weights load_weights(const File& file, const Program& program, const Site& site) {
  const Device::Guard guard(site.device);
  return Loader(file, program, site).load();
}

}  // namespace precast::model
