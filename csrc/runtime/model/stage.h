// A stage of a model that is loaded on a device. Threads can share it.
#pragma once

#include <mutex>

#include "model/weights.h"

namespace precast::model {

// A stage's calls at one set of sizes. It never changes.
class Script {
 public:
  Script(const Contents& contents, const Stage& stage, const Program& program, const Site& site,
         const Weights& weights, const Sizes& sizes);

  // The arena, and after it the most scratch that any call needs.
  int64_t workspace_bytes() const { return kBufferAlignment + arena_bytes_ + scratch_bytes_; }

  // `ports` has an address for each of the model's. The device must be current.
  void run(const int64_t* ports, int64_t workspace, void* stream) const;

 private:
  std::vector<Region> place_buffers(const Stage& stage, const Weights& weights, const Sizes& sizes);
  void measure_scratch(int64_t port_alignment);

  const Contents& contents_;
  const Program& program_;
  const Device& device_;
  std::vector<BoundCall> calls_;
  int64_t arena_bytes_ = 0, scratch_bytes_ = 0;
};

class LoadedStage {
 public:
  // It also makes the script of the usual sizes, so that what the device lacks shows at once.
  LoadedStage(const File& file, const Stage& stage, const Program& program, Site site);

  const Device& device() const { return site_.device; }
  int64_t weight_bytes() const { return weights_.bytes; }

  // Sizes that are new choose their kernels here, and load any that no others have used.
  std::shared_ptr<const Script> script(const Sizes& sizes) const;

 private:
  struct Known {
    std::shared_ptr<const Script> script;
    uint64_t last_use;
  };

  const std::shared_ptr<const Contents> contents_;
  const Stage& stage_;
  const Program& program_;
  const Site site_;
  Weights weights_;
  mutable std::mutex mutex_;  // which guards the next two
  mutable std::map<std::vector<int64_t>, Known> scripts_;
  mutable uint64_t uses_ = 0;
};

}  // namespace precast::model
