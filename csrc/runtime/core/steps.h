// A variant whose steps are loaded on a device.
#pragma once

#include "core/device.h"

namespace precast {

// In all of these, `values` are those of the operator's signature.
class LoadedStep {
 public:
  virtual ~LoadedStep() = default;

  // The size of the prepared weight that it reads, if any.
  virtual int64_t prepared_bytes() const { return 0; }
  // Lays out that weight, from a contiguous one.
  virtual void prepare(int64_t /*weight*/, int64_t /*prepared*/, void* /*stream*/) const {}
  // What it needs beyond the scratch that its variant declares.
  virtual int64_t workspace_bytes(const Values& /*values*/) const { return 0; }
  virtual void run(const Values& values, int64_t workspace, int64_t workspace_bytes,
                   void* stream) const = 0;
};

// Loads a step that is a matmul, given the values that are settled. This folder cannot.
using MatmulLoader = std::function<std::unique_ptr<LoadedStep>(const Step&, const Values&)>;

// Why the variant cannot run a call with these values. It is empty if the variant can.
std::string why_unfit(const Variant& variant, const Values& values, const Device& device);

class LoadedVariant {
 public:
  // The device must be current, here and for `run`.
  LoadedVariant(const std::shared_ptr<const Pack>& pack, const Variant& variant,
                const Device& device, const Values& settled, const MatmulLoader& load_matmul);

  int64_t workspace_bytes(const Values& values) const;
  void run(const Values& values, int64_t workspace, int64_t workspace_bytes, void* stream) const;

  // The step that reads a prepared weight, or null.
  const LoadedStep* preparing_step() const;

 private:
  int64_t scratch_bytes(const Values& values) const;

  const Variant& variant_;
  std::vector<std::unique_ptr<LoadedStep>> steps_;
};

}  // namespace precast
