// Runs a launch's tasks on several threads. Threads claim tasks, so no result depends on them.
#pragma once

#include <cstdint>

namespace precast::cpu {

class Job {
 public:
  // `seat` is below thread_count(), and no two threads have the same one at a time.
  virtual void run(int64_t first_task, int64_t end_task, int seat) const noexcept = 0;

 protected:
  ~Job() = default;
};

// GOMP_parallel, which runs a function on each thread of the caller's OpenMP team.
using Team = void (*)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);

// It is found at its first use, and again in the child of a fork.
int thread_count();

// Returns when all tasks have run. `team` may be null. If it is not, its threads do the work, since
// they spin for a while after their library's last call, and would compete with ours.
void run_tasks(const Job& job, int64_t tasks, Team team);

}  // namespace precast::cpu
