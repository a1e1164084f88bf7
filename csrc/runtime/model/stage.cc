#include "model/stage.h"

#include <algorithm>

namespace precast::model {
namespace {

constexpr size_t kMostScripts = 128;  // The one that was used longest ago makes room.

}  // namespace

Script::Script(const Contents& contents, const Stage& stage, const Program& program,
               const Site& site, const Weights& weights, const Sizes& sizes)
    : contents_(contents), program_(program), device_(site.device) {
  const std::vector<Region> regions = place_buffers(stage, weights, sizes);
  Binder binder(contents, site, sizes);
  for (size_t at = 0; at < program.calls.size(); ++at) {
    const Call& call = program.calls[at];
    const std::optional<Region>& laid_out = weights.laid_out[at];
    const auto weight = laid_out ? Binder::Weight::kPrepared : Binder::Weight::kPlain;
    blaming(contents, call, [&] {
      calls_.emplace_back(binder.bind(call, weight), call, sizes, regions, laid_out);
    });
  }
  // A caller's arrays may be aligned more or less, and so run different variants.
  measure_scratch(kAlignment);
  measure_scratch(kBufferAlignment);
}

std::vector<Region> Script::place_buffers(const Stage& stage, const Weights& weights,
                                          const Sizes& sizes) {
  std::vector<Region> regions = weights.regions;
  for (size_t at = 0; at < regions.size(); ++at) {
    const Buffer& buffer = program_.buffers[at];
    if (buffer.place == Buffer::Place::kPort) {
      const bool is_written = std::count(stage.writes.begin(), stage.writes.end(), buffer.source);
      const int64_t bytes = contents_.index.ports[buffer.source].bytes(sizes);
      regions[at] = {Region::kFirstPort + buffer.source, 0, bytes, buffer.dtype, is_written};
    } else if (buffer.place == Buffer::Place::kArena) {
      int64_t start = 0;
      for (const size_t below : buffer.above) {
        start = std::max(start, regions[below].offset + regions[below].bytes);
      }
      start = round_up(start, kBufferAlignment);
      regions[at] = {Region::kArena, start, buffer.bytes(sizes), buffer.dtype, true};
      arena_bytes_ = std::max(arena_bytes_, round_up(start + regions[at].bytes, kBufferAlignment));
      if (arena_bytes_ <= kLargestSize) continue;
      fail(PRECAST_INPUT_ERROR, contents_.label,
           " would need more memory at these sizes than any device has: pass smaller inputs");
    }
  }
  return regions;
}

void Script::measure_scratch(int64_t port_alignment) {
  std::vector<int64_t> bases(Region::kFirstPort + contents_.index.ports.size(), port_alignment);
  bases[Region::kAbsolute] = 0;
  bases[Region::kArena] = kBufferAlignment;
  for (size_t at = 0; at < calls_.size(); ++at) {
    blaming(contents_, program_.calls[at], [&] {
      scratch_bytes_ = std::max(scratch_bytes_, calls_[at].scratch_bytes(bases.data()));
    });
  }
}

void Script::run(const int64_t* ports, int64_t workspace, void* stream) const {
  const int64_t arena = round_up(workspace, kBufferAlignment);
  std::vector<int64_t> bases = {0, arena};
  bases.insert(bases.end(), ports, ports + contents_.index.ports.size());
  for (size_t at = 0; at < calls_.size(); ++at) {
    blaming(contents_, program_.calls[at], [&] {
      calls_[at].run(device_, bases.data(), arena + arena_bytes_, scratch_bytes_, stream);
    });
  }
}

LoadedStage::LoadedStage(const File& file, const Stage& stage, const Program& program, Site site)
    : contents_(file.contents()), stage_(stage), program_(program), site_(std::move(site)) {
  contents_->examine([&] { weights_ = load_weights(file, program, site_); });
  script(contents_->index.usual_sizes());
}

std::shared_ptr<const Script> LoadedStage::script(const Sizes& sizes) const {
  const std::vector<int64_t> key(sizes.begin(), sizes.begin() + contents_->index.dimensions.size());
  std::unique_lock lock(mutex_);
  if (const auto found = scripts_.find(key); found != scripts_.end()) {
    found->second.last_use = ++uses_;
    return found->second.script;
  }
  lock.unlock();  // Other threads' calls need not wait for the choosing.
  std::shared_ptr<const Script> made;
  contents_->examine([&] {
    made = std::make_shared<Script>(*contents_, stage_, program_, site_, weights_, sizes);
  });
  lock.lock();
  if (scripts_.size() >= kMostScripts) {
    scripts_.erase(std::min_element(scripts_.begin(), scripts_.end(), [](auto& one, auto& other) {
      return one.second.last_use < other.second.last_use;
    }));
  }
  scripts_[key] = {made, ++uses_};
  return made;
}

}  // namespace precast::model
