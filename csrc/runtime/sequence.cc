#include "sequence.h"

#include <iterator>

#include "error.h"

namespace precast {
namespace {

#define PRECAST_MEMBER(name) &Variables::name,
constexpr int64_t Variables::* kValues[] = {PRECAST_VALUES(PRECAST_MEMBER)};
#undef PRECAST_MEMBER

constexpr int64_t kLargestGrid[] = {INT32_MAX, 65535, 65535};

[[noreturn]] void refuse_launch(const char* fault) {
  fail(PRECAST_PACK_ERROR, "a routine's launch ", fault, ": build the pack again");
}

void check_limits(const Kernel& kernel, const Variables& variables, const Device& device) {
  if (kernel.shared_bytes > device.shared_bytes) {
    fail(PRECAST_UNSUPPORTED_ERROR, kernel.name, " needs ", kernel.shared_bytes,
         " bytes of shared memory, and ", device.name, " has ", device.shared_bytes,
         " for a block: build the pack for this GPU's architecture");
  }
  for (size_t axis = 0; axis < kernel.grid.size(); ++axis) {
    if (const int64_t size = kernel.grid[axis](variables); size > kLargestGrid[axis]) {
      fail(PRECAST_UNSUPPORTED_ERROR, kernel.name, " would need ", size,
           " blocks on an axis that holds ", kLargestGrid[axis], ": split the problem");
    }
  }
}

}  // namespace

Sequence::Sequence(const std::shared_ptr<const Pack>& pack,
                   const precast_private_sequence_desc& desc)
    : device_(device(desc.device)), address_count_(desc.address_count) {
  const DeviceGuard guard(device_);
  for (size_t index = 0; index < desc.launch_count; ++index) {
    steps_.push_back(bind(pack, desc.launches[index]));
  }
}

Sequence::Step Sequence::bind(const std::shared_ptr<const Pack>& pack,
                              const precast_private_launch& launch) const {
  if (launch.kernel >= pack->kernels.size()) refuse_launch("names a kernel that the pack lacks");
  if (launch.value_count > std::size(kValues)) refuse_launch("has too many values");
  Variables variables;
  variables.processors = device_.processors;
  variables.dependent = launch.dependent && device_.capability >= 90;
  decltype(Step::addressed) addressed;
  for (size_t index = 0; index < launch.value_count; ++index) {
    const auto [address, constant] = launch.values[index];
    if (address >= static_cast<int64_t>(address_count_)) refuse_launch("names no operand");
    variables.*kValues[index] = constant;
    if (address >= 0) addressed.emplace_back(kValues[index], address);
  }
  const Kernel& kernel = pack->kernels[launch.kernel];
  check_limits(kernel, variables, device_);
  return {LoadedKernel(pack, kernel, device_), variables, addressed};
}

void Sequence::run(const int64_t* addresses, size_t count, CUstream stream) const {
  if (count != address_count_) {
    fail(PRECAST_INPUT_ERROR, count, " addresses were given: pass ", address_count_);
  }
  const DeviceGuard guard(device_);
  for (const Step& step : steps_) {
    Variables variables = step.variables;
    for (const auto& [value, address] : step.addressed) variables.*value += addresses[address];
    step.kernel.launch(variables, stream);
  }
}

}  // namespace precast
