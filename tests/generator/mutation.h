// What the fuzzers share: seeded changes to a file whose header is a pack's or a model's.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <random>
#include <string>

#include "core/checksum.h"

namespace {

constexpr size_t kChecksumAt = 12, kSizeAt = 16, kHeaderBytes = 24;
constexpr int64_t kEdges[] = {0,  1,  2,   3,    5,         6,         9,         17,
                              49, -1, 257, 1025, INT32_MAX, INT64_MAX, INT64_MIN, 1LL << 32};

std::mt19937_64 generator;

size_t below(size_t limit) { return limit ? generator() % limit : 0; }
int64_t edge() { return kEdges[below(std::size(kEdges))]; }

void expect(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

int64_t integer_at(const std::string& bytes, size_t at) {
  int64_t value = -1;
  if (at + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[at], sizeof value);
  return value;
}

template <typename Integer>
void overwrite(std::string& bytes, size_t at, Integer value) {
  if (at + sizeof value <= bytes.size()) std::memcpy(&bytes[at], &value, sizeof value);
}

void mutate_bytes(std::string& bytes) {
  if (bytes.empty()) return;
  const size_t at = below(bytes.size()), size = 1 + below(24);
  switch (below(8)) {
    case 0: bytes.resize(at); break;
    case 1: bytes.erase(at, size); break;
    case 2: bytes.insert(at, bytes.substr(below(bytes.size()), size)); break;
    case 3: bytes[at] = static_cast<char>(generator()); break;
    default: bytes[at] ^= static_cast<char>(1 << below(8));
  }
}

// Most of an index is text, so this looks for something like a count, a length or a row's number.
void mutate_number(std::string& bytes) {
  for (int tries = 0; tries < 1000; ++tries) {
    const size_t at = below(bytes.size());
    if (const int64_t old = integer_at(bytes, at); old >= 0 && old < 256) {
      return overwrite(bytes, at, below(2) ? edge() : old + static_cast<int64_t>(below(5)) - 2);
    }
  }
}

// Otherwise the checksum would turn nearly every input away.
void seal(std::string& bytes) {
  if (bytes.size() < kHeaderBytes) return;
  const auto index = std::string_view(bytes).substr(kHeaderBytes, integer_at(bytes, kSizeAt));
  overwrite(bytes, kChecksumAt, precast::crc32(index));
}

std::string mutated(std::string bytes) {
  for (size_t left = 1 + below(2); left > 0; --left) {
    below(3) ? mutate_number(bytes) : mutate_bytes(bytes);
  }
  if (below(16)) seal(bytes);
  return bytes;
}

// The path of a file that has these bytes until the next call.
std::string as_file(const std::string& bytes) {
  static const int file = memfd_create("fuzzed", 0);
  const auto size = static_cast<ssize_t>(bytes.size());
  expect(!ftruncate(file, 0) && pwrite(file, bytes.data(), size, 0) == size, "a scratch file");
  return "/proc/self/fd/" + std::to_string(file);
}

}  // namespace
