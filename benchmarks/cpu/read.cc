// The floor of a matmul at M = 1: it only reads the bytes. Two streams are faster than one or four.
#include <cstddef>
#include <cstdint>

extern "C" uint64_t read_all(const char* start, size_t bytes) {
  using Line = uint64_t __attribute__((vector_size(64)));
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % sizeof(Line);
  const auto* lines = reinterpret_cast<const Line*>(start + skipped);
  const size_t half = (bytes - skipped) / sizeof(Line) / 2;
  Line sum{};
  for (size_t line = 0; line < half; ++line) sum ^= lines[line] ^ lines[half + line];
  return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}
