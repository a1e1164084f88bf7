// Eight threads start CUDA and make plans at once. Then each uses a plan of its own on one GPU,
// and a shared plan on the other, at made-up addresses.
#undef NDEBUG
#include <precast.h>
#include <pthread.h>

#include <cassert>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int64_t kThreads = 8, kN = 64, kK = 256;
pthread_barrier_t barrier;
precast_plan* plans[kThreads + 1];

void* at(int64_t address) { return reinterpret_cast<void*>(address); }

precast_status multiply(const precast_plan* plan, int64_t thread, int64_t m, int64_t k) {
  const int64_t x_shape[] = {m, k}, y_shape[] = {m, kN};
  const precast_tensor x{at((thread << 40) + 16 * m), x_shape, nullptr, 2, PRECAST_BFLOAT16};
  const precast_tensor y{at(int64_t{1} << 50), y_shape, nullptr, 2, PRECAST_BFLOAT16};
  precast_matmul_args args{};
  args.struct_size = sizeof args;
  args.prepared = at(int64_t{1} << 36);
  args.x = &x;
  args.y = &y;
  args.stream = at(thread);
  return precast_matmul(plan, &args);
}

void work(int64_t thread) {
  precast_weight_desc desc{};
  desc.struct_size = sizeof desc;
  desc.dtype = "int4";
  desc.n = kN;
  desc.k = kK;
  desc.group_size = 128;
  desc.activation = PRECAST_BFLOAT16;
  desc.device = thread % 2;
  precast_pack* pack;
  pthread_barrier_wait(&barrier);
  assert(precast_pack_open(nullptr, &pack) == PRECAST_OK);
  assert(precast_plan_create(pack, &desc, &plans[thread]) == PRECAST_OK);
  precast_pack_close(pack);

  assert(multiply(plans[thread], thread, 1, 1000 + thread) == PRECAST_INPUT_ERROR);
  pthread_barrier_wait(&barrier);
  for (int64_t m = 1; m <= 50; ++m) {
    assert(multiply(plans[thread], thread, m, kK) == PRECAST_OK);
    assert(multiply(plans[1 + thread % 2], thread, m, kK) == PRECAST_OK);
  }
  assert(std::string(precast_last_error()).find(std::to_string(1000 + thread)) !=
         std::string::npos);
}

}  // namespace

int main() {
  pthread_barrier_init(&barrier, nullptr, kThreads);
  std::vector<std::thread> threads;
  for (int64_t thread = 1; thread <= kThreads; ++thread) threads.emplace_back(work, thread);
  for (std::thread& thread : threads) thread.join();
  assert(*precast_last_error() == '\0');
}
