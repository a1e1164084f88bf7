// One of a model's calls at given sizes, which needs only addresses to run.
#pragma once

#include <map>

#include "core/binding.h"
#include "model/file.h"

namespace precast::model {

// Where a stage runs.
struct Site {
  const Device& device;
  DeviceFacts facts;  // by which kernels are chosen. They may name an older instruction set
  MatmulLoader load_matmul;
};

// Some memory, which lies at a distance from one of the addresses that a run is given.
struct Region {
  static constexpr size_t kAbsolute = 0, kArena = 1, kFirstPort = 2;  // the values of `base`

  size_t base = kAbsolute;
  int64_t offset = 0, bytes = 0;
  int32_t dtype = 0;
  bool may_be_written = false;
};

// Binds calls' operators at one set of sizes. Calls that are alike share a binding.
class Binder {
 public:
  enum class Weight { kPlain, kEither, kPrepared };

  Binder(const Contents& contents, const Site& site, const Sizes& sizes)
      : sizes(sizes), contents_(contents), site_(site) {}

  std::shared_ptr<const Binding> bind(const Call& call, Weight weight);

  const Sizes sizes;

 private:
  const Contents& contents_;
  const Site& site_;
  std::map<std::tuple<const Operator*, GivenSizes, Weight>, std::shared_ptr<const Binding>> known_;
};

// An array that is known to lie within its region.
struct View {
  // `values` are those of the operand's signature.
  View(const Operand& operand, const Values& values, const Argument& argument, const Sizes& sizes,
       const Region& region);

  size_t base;
  int64_t offset;
  int32_t dtype;
  std::vector<int64_t> shape, strides;
};

class BoundCall {
 public:
  // `regions` has one for each buffer. `laid_out` is the prepared weight, if the binding takes one.
  BoundCall(std::shared_ptr<const Binding> binding, const Call& call, const Sizes& sizes,
            const std::vector<Region>& regions, const std::optional<Region>& laid_out);

  // `bases` has the address that each value of a region's `base` stands for.
  int64_t scratch_bytes(const int64_t* bases) const;
  // A check waits for its own kernel and may throw its failure, unless the stream is capturing.
  void run(const Device& device, const int64_t* bases, int64_t scratch, int64_t scratch_bytes,
           void* stream) const;

 private:
  class Arguments;

  void check(const Device& device, precast_operator_args args) const;

  std::shared_ptr<const Binding> binding_;
  std::string failure_;
  std::vector<std::optional<View>> operands_;  // in the signature's order, as are the scalars
  std::vector<precast_scalar> scalars_;
};

// The arguments that a call passes, with or without a prepared weight.
std::vector<const Argument*> arguments_of(const Call& call, bool is_prepared);

// Runs the body, and starts the message of any error with the file and the call's node.
template <typename Body>
void blaming(const Contents& contents, const Call& call, Body body) try {
  body();
} catch (const Error& error) {
  fail(error.status, contents.label, ", node ", call.node, ": ", error.what());
}

}  // namespace precast::model
