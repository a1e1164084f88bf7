// What the processor and the operating system allow.
#pragma once

#include <string>

namespace precast::cpu {

// spec/cpu.py has the same names and capabilities.
struct InstructionSet {
  const char* name;
  int capability, oldest_capability;
};

// The best that there are kernels for. Its name is "none" if there is no such set.
InstructionSet instruction_set();

// The least of the cores in this thread's affinity, any cgroup's quota, and OMP_NUM_THREADS.
// `root` stands before the paths of /proc and /sys.
int usable_threads(const std::string& root = "");

}  // namespace precast::cpu
