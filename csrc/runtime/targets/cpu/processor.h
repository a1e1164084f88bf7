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

// Such as "AuthenticAMD family 25 model 17", by which tuning records know a processor. A brand
// name would not do, since virtual machines give many generations the same one.
std::string model_name();

// The least of the cores in this thread's affinity, any cgroup's quota, and OMP_NUM_THREADS.
// `root` stands before the paths of /proc and /sys.
int usable_threads(const std::string& root = "");

}  // namespace precast::cpu
