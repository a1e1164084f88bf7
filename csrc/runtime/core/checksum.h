// The CRC-32 of zlib, which a manylinux wheel cannot count on finding.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace precast {

// `earlier` is the checksum of any bytes that come before these.
inline uint32_t crc32(std::string_view bytes, uint32_t earlier = 0) {
  constexpr int kStep = 16;  // bytes at a time
  // The effect of a byte that so many zeros follow.
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, kStep> entries{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : entries) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
        table[byte] = crc;
      }
    }
    return entries;
  }();
  uint32_t crc = ~earlier;
  for (; bytes.size() >= kStep; bytes.remove_prefix(kStep)) {
    uint64_t words[2];
    std::memcpy(words, bytes.data(), kStep);
    words[0] ^= crc;
    crc = 0;
    // Only the first four bytes wait for the step before, so they come last.
    for (int index = kStep - 1; index >= 0; --index) {
      crc ^= tables[kStep - 1 - index][words[index / 8] >> index % 8 * 8 & 0xFF];
    }
  }
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ tables[0][(crc ^ byte) & 0xFF];
  return ~crc;
}

}  // namespace precast
