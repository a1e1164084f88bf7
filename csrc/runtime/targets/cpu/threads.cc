#include "targets/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "targets/cpu/processor.h"

namespace precast::cpu {
namespace {

// Longer than the gaps between a decoder's calls, and than it takes to wake a thread.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr int kSpinsPerYield = 64;

// Gives way now and then, since the thread that it waits for may need this very core.
template <typename Condition>
void spin_until(Condition is_met) {
  for (int spins = 1; !is_met(); ++spins) {
    if (spins % kSpinsPerYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }
}

// The tasks of one job at a time. A thread that comes late finds none, and so touches no job.
class Queue {
 public:
  explicit Queue(int threads) : threads_(threads) {}

  void open(const Job& job, int64_t tasks) {
    job_ = &job;
    tasks_ = tasks;
    unfinished_ = tasks;
    unclaimed_ = tasks;
  }

  bool has_unclaimed() const { return unclaimed_ > 0; }
  bool is_finished() const { return unfinished_ == 0; }

  // Neighbouring tasks read neighbouring memory, so shares start large. They shrink to end evenly.
  void work(int seat) {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      const int64_t share = std::max<int64_t>(left / (2 * threads_), 1);
      if (!unclaimed_.compare_exchange_weak(left, left - share)) continue;
      job_->run(tasks_ - left, tasks_ - left + share, seat);
      unfinished_ -= share;
    }
  }

 private:
  const int threads_;
  const Job* job_ = nullptr;
  int64_t tasks_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
};

class Pool {
 public:
  const int threads = usable_threads();

  // The caller works too, and never waits for a worker to wake. It works alone while the pool
  // serves another caller.
  void run(const Job& job, int64_t tasks) {
    const std::unique_lock turn(caller_mutex_, std::try_to_lock);
    if (!turn) return job.run(0, tasks, 0);
    const int wanted = static_cast<int>(std::min<int64_t>(threads, tasks)) - 1;
    if (workers_ < wanted) start_workers(wanted);
    queue_.open(job, tasks);
    if (sleepers_ > 0) {
      const std::lock_guard lock(sleep_mutex_);
      wake_.notify_all();
    }
    queue_.work(0);
    spin_until([&] { return queue_.is_finished(); });
  }

 private:
  // A worker takes no signal, since the program's own threads expect those.
  void start_workers(int wanted) {
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::exception&) {  // The system allows no more, so fewer do the same work.
    }
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  }

  [[noreturn]] void serve(int seat) {
    pthread_setname_np(pthread_self(), "precast");
    for (;;) {
      queue_.work(seat);
      const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
      const auto is_late = [&] { return std::chrono::steady_clock::now() > bedtime; };
      spin_until([&] { return queue_.has_unclaimed() || is_late(); });
      if (!is_late()) continue;
      std::unique_lock lock(sleep_mutex_);
      ++sleepers_;
      if (!queue_.has_unclaimed()) wake_.wait(lock);
      --sleepers_;
    }
  }

  Queue queue_{threads};
  std::mutex caller_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  int workers_ = 0;
};

// No pool is ever freed, since its workers outlive static destructors.
std::atomic<Pool*> current_pool{nullptr};
bool is_forked = false;

// The child of a fork has none of its parent's threads, and an OpenMP team would wait for them.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  current_pool = nullptr;
  is_forked = true;
});

Pool& pool() {
  if (Pool* const known = current_pool) return *known;
  Pool *const made = new Pool, *rival = nullptr;
  if (current_pool.compare_exchange_strong(rival, made)) return *made;
  delete made;
  return *rival;
}

void run_on_team(const Job& job, int64_t tasks, Team team) {
  struct Shared {
    int threads;
    Queue queue{threads};
    std::atomic<int> seats{0};
  } shared{thread_count()};
  shared.queue.open(job, tasks);
  const auto join = [](void* address) {
    Shared& shared = *static_cast<Shared*>(address);
    if (const int seat = shared.seats++; seat < shared.threads) shared.queue.work(seat);
  };
  team(join, &shared, 0, 0);  // The team keeps its own size, since a change would restart threads.
}

}  // namespace

int thread_count() { return pool().threads; }

void run_tasks(const Job& job, int64_t tasks, Team team) {
  if (tasks == 1 || thread_count() == 1) return job.run(0, tasks, 0);
  if (team && !is_forked) return run_on_team(job, tasks, team);
  pool().run(job, tasks);
}

}  // namespace precast::cpu
