// The C ABI's matmul.
#include <tuple>

#include "api/boundary.h"
#include "matmul/plan.h"
#include "targets/cuda/target.h"

using namespace precast;

struct precast_plan : Plan {
  using Plan::Plan;
};

static precast_status create_plan(const precast_pack* pack, const precast_weight_desc* given,
                                  const std::optional<Pin>& pin, precast_plan** plan,
                                  const precast_private_tuning& found = {}) {
  return guarded([&] {
    precast_plan*& result = required(plan, "plan");
    const std::shared_ptr<const Pack>& source = required(pack, "pack").pack;
    const precast_weight_desc desc = checked(versioned(given, "desc"));
    Tuning tuning;
    tuning.winners.assign(found.winners, found.winners + found.winner_count);
    tuning.failed.insert(found.failed, found.failed + found.failed_count);
    result = new precast_plan(source, cuda::device(desc.device), desc, pin, tuning);
  });
}

precast_status precast_plan_create(const precast_pack* pack, const precast_weight_desc* desc,
                                   precast_plan** plan) {
  return create_plan(pack, desc, std::nullopt, plan);
}

void precast_plan_destroy(precast_plan* plan) { delete plan; }

size_t precast_prepared_bytes(const precast_plan* plan) {
  return plan ? plan->prepared_bytes() : 0;
}

precast_status precast_prepare(const precast_plan* plan, const precast_prepare_args* args) {
  return guarded([&] { required(plan, "plan").prepare(versioned(args, "args")); });
}

precast_status precast_workspace_bytes(const precast_plan* plan, const precast_matmul_args* args,
                                       size_t* bytes) {
  return guarded([&] {
    const precast_tensor& x = required(versioned(args, "args").x, "x");
    required(bytes, "bytes") = required(plan, "plan").workspace_bytes(x);
  });
}

precast_status precast_matmul(const precast_plan* plan, const precast_matmul_args* args) {
  return guarded([&] { required(plan, "plan").matmul(versioned(args, "args")); });
}

precast_status precast_private_resolve(const precast_pack* pack, const precast_weight_desc* desc,
                                       precast_private_resolution* resolution) {
  return guarded([&] {
    const auto [family, served] = resolve(*pack->pack, cuda::device_facts(desc->device), *desc);
    *resolution = {family->architecture.name.c_str(), served->group_size, served->block_rows};
  });
}

precast_status precast_private_explain(const precast_plan* plan, int64_t m,
                                       precast_private_choice* choice) {
  return guarded([&] { *choice = plan->explain(m); });
}

precast_status precast_private_plan_pinned(const precast_pack* pack,
                                           const precast_weight_desc* desc, const char* schedule,
                                           int64_t split, precast_plan** plan) {
  return create_plan(pack, desc, Pin{schedule, split}, plan);
}

precast_status precast_private_plan_tuned(const precast_pack* pack, const precast_weight_desc* desc,
                                          const precast_private_tuning* tuning,
                                          precast_plan** plan) {
  return create_plan(pack, desc, std::nullopt, plan, *tuning);
}

size_t precast_private_option_count(const precast_plan* plan) { return plan->option_count(); }

precast_status precast_private_estimate(const precast_plan* plan, size_t number, int64_t m,
                                        precast_private_option* option, double* nanoseconds) {
  return guarded([&] { std::tie(*option, *nanoseconds) = plan->estimate(number, m); });
}

precast_status precast_private_compare(const precast_plan* plan,
                                       const precast_private_comparison* comparison, void* stream) {
  return guarded([&] { plan->compare(*comparison, stream); });
}
