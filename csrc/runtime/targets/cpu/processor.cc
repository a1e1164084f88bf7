#include "targets/cpu/processor.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <fstream>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace precast::cpu {
namespace {

constexpr InstructionSet kNone{"none", 0, 1};
constexpr size_t kAffinitySets = 16;  // of 1024 cores each

#if defined(__x86_64__)

struct Leaf {
  Leaf(unsigned number, unsigned part) { __get_cpuid_count(number, part, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;  // They stay 0 for a leaf that the processor lacks.
};

bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

// The registers that the operating system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// LLVM may use any instruction of x86-64-v3 and of x86-64-v4, so all of them must be there.
InstructionSet find_instruction_set() {
  constexpr unsigned kAvxRegisters = 0x6, kAvx512Registers = 0xE6, kBfloat16 = 1 << 5;
  const Leaf basic(1, 0), extended(7, 0), further(7, 1), amd(0x80000001, 0);
  const bool has_avx2 =
      has_all(basic.c, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_MOVBE |
                           bit_FMA | bit_F16C | bit_AVX | bit_OSXSAVE) &&
      has_all(extended.b, bit_AVX2 | bit_BMI | bit_BMI2) &&
      has_all(amd.c, bit_LZCNT | bit_LAHF_LM) && has_all(saved_registers(), kAvxRegisters);
  if (!has_avx2) return kNone;
  const bool has_avx512 = has_all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD |
                                                  bit_AVX512BW | bit_AVX512VL) &&
                          has_all(extended.c, bit_AVX512VNNI) && has_all(further.a, kBfloat16) &&
                          has_all(saved_registers(), kAvx512Registers);
  return has_avx512 ? InstructionSet{"avx512", 3, 2} : InstructionSet{"avx2", 2, 2};
}

std::string find_model_name() {
  const Leaf vendor(0, 0);
  const unsigned letters[] = {vendor.b, vendor.d, vendor.c}, signature = Leaf(1, 0).a;
  std::string name(reinterpret_cast<const char*>(letters), sizeof letters);
  std::replace_if(name.begin(), name.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
  const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
  const unsigned model = (signature >> 4 & 0xF) | (signature >> 12 & 0xF0);
  return name + " family " + std::to_string(family) + " model " + std::to_string(model);
}

#elif defined(__aarch64__)

InstructionSet find_instruction_set() {
  constexpr unsigned long kWanted = HWCAP_ASIMD | HWCAP_ASIMDDP;
  return (getauxval(AT_HWCAP) & kWanted) == kWanted ? InstructionSet{"neon", 1, 1} : kNone;
}

// Linux answers for this register wherever it reports HWCAP_CPUID.
std::string find_model_name() {
  uint64_t id = 0;
  if (getauxval(AT_HWCAP) & HWCAP_CPUID) __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
  return "Arm implementer " + std::to_string(id >> 24 & 0xFF) + " part " +
         std::to_string(id >> 4 & 0xFFF);
}

#else

InstructionSet find_instruction_set() { return kNone; }

std::string find_model_name() { return "this processor"; }

#endif

int cores_in_affinity() {
  cpu_set_t sets[kAffinitySets];
  return sched_getaffinity(0, sizeof sets, sets) == 0 ? CPU_COUNT_S(sizeof sets, sets) : 1;
}

// A quota of "max" or of -1 is none. Part of a core counts as a whole one.
int64_t cores_in_quota(const std::string& folder, bool is_version_2) {
  int64_t quota = 0, period = 0;
  if (is_version_2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT_MAX;
}

// A line of /proc/self/cgroup is NUMBER:CONTROLLERS:PATH. A group's parents limit it too, and a
// container may have its own group mounted at the top.
int64_t cores_in_cgroups(const std::string& root) {
  int64_t cores = INT_MAX;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string top = root + (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      cores = std::min(cores, cores_in_quota(top + path, is_version_2));
    }
  }
  return cores;
}

// Of a list such as "4,2", the first number counts. Like OpenMP, this ignores anything else.
int64_t threads_in_environment() {
  const char* const text = std::getenv("OMP_NUM_THREADS");
  const int64_t count = text ? std::strtoll(text, nullptr, 10) : 0;
  return count > 0 ? count : INT_MAX;
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet found = find_instruction_set();
  return found;
}

std::string model_name() { return find_model_name(); }

int usable_threads(const std::string& root) {
  return static_cast<int>(
      std::min<int64_t>({cores_in_affinity(), cores_in_cgroups(root), threads_in_environment()}));
}

}  // namespace precast::cpu
