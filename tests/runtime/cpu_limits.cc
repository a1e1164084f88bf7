// Prints the threads that the CPU target would use, with /proc and /sys under the given folder.
#include <cstdio>

#include "targets/cpu/processor.h"

int main(int, char** arguments) { std::printf("%d", precast::cpu::usable_threads(arguments[1])); }
