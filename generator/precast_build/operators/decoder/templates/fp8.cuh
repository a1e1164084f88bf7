// Rounds to the nearest even code and saturates, as the instruction of sm_89 and later does.
template <int kMantissaBits, int kBias, uint32_t kLargestCode>
__device__ __forceinline__ uint32_t fp8_code(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0x7F;
  const int exponent = (int)(magnitude >> 23) - 127 + kBias;  // as the code would hold it
  const int shortfall = exponent < 1 ? 1 - exponent : 0;
  const int shift = min(23 - kMantissaBits + shortfall, 31);
  const uint32_t significand = (magnitude & 0x7FFFFF) | 0x800000;
  const uint32_t half = (1u << (shift - 1)) - 1 + (significand >> shift & 1);
  const uint32_t steps = (uint32_t)(exponent + shortfall - 1) << kMantissaBits;
  return (bits >> 31 << 7) | min(steps + ((significand + half) >> shift), kLargestCode);
}

// The codes of two floats, which are given as their bits.
__device__ __forceinline__ uint32_t fp8_pair(int is_e5m2, uint32_t low, uint32_t high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  if (is_e5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "r"(high), "r"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "r"(high), "r"(low));
  }
  return pair;
#else
  return is_e5m2 ? fp8_code<2, 15, 0x7B>(low) | fp8_code<2, 15, 0x7B>(high) << 8
                 : fp8_code<3, 7, 0x7E>(low) | fp8_code<3, 7, 0x7E>(high) << 8;
#endif
}
