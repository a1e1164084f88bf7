#include "matmul/variables.h"

#include <unordered_map>

namespace precast {

Slots::Slots(const Scope& scope) {
#define PRECAST_ENTRY(name) {#name, &Variables::name},
  static const std::unordered_map<std::string_view, int64_t Variables::*> kMembers = {
      PRECAST_VARIABLES(PRECAST_ENTRY)};
#undef PRECAST_ENTRY
  for (const std::string& name : scope.names()) {
    const auto found = kMembers.find(name);
    if (found == kMembers.end()) throw UnknownName("variable", name);
    members_.push_back(found->second);
  }
}

void check_variables(const Pack& pack) {
  pack.examine([&] {
    for (const Family& family : pack.families) {
      std::vector<const Kernel*> kernels = family.preparation;
      kernels.insert(kernels.end(), {family.gather, family.compare});
      if (family.quantize) kernels.push_back(family.quantize);
      for (const Schedule& schedule : family.schedules) kernels.push_back(schedule.kernel);
      Slots{family.scope};
      for (const Kernel* kernel : kernels) Slots{kernel->scope};
    }
  });
}

int64_t LoadedKernel::usable_processors(int64_t split) const {
  Variables smallest;
  smallest.M = smallest.N = smallest.K = smallest.processors = 1;
  smallest.split = split;
  return function_->usable_processors(slots_.values(smallest));
}

}  // namespace precast
