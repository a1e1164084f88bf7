// Conversions between 8-bit floats and wider ones. From sm_89 on they are instructions.

// The two codes in the low half of `codes`, as two float16, which hold every code exactly.
__device__ __forceinline__ uint32_t widen_e5m2(uint32_t codes) {
  return (codes & 0xFF) << 8 | (codes & 0xFF00) << 16;
}

__device__ __forceinline__ uint32_t widen_e4m3(uint32_t codes) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((uint16_t)codes));
#else
  const uint32_t spread = widen_e5m2(codes), magnitudes = spread >> 1 & 0x3F803F80;
  const uint32_t nan_bits = (magnitudes + 0x00800080) & 0x40004000;
  const uint32_t small = (spread & 0x80008000) | magnitudes | nan_bits;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5C005C00));  // by 256
#endif
  return pair;
}

// The nearest code, with ties to even. It saturates at `largest`, and keeps a NaN.
template <int mantissa_bits, int bias, uint32_t largest>
__device__ __forceinline__ uint32_t round_to_code(float value) {
  constexpr int dropped = 23 - mantissa_bits;
  union Number {
    float value;
    uint32_t bits;
  } number{value}, ulp_scale;
  const uint32_t sign = number.bits >> 24 & 0x80;
  number.bits &= 0x7FFFFFFF;
  if (number.bits > 0x7F800000) return 0x7F;
  if (number.bits < (128u - bias) << 23) {  // The sum's last bit is worth a subnormal code's.
    ulp_scale.bits = (128u - bias + dropped) << 23;
    number.value += ulp_scale.value;
    return sign | (number.bits - ulp_scale.bits);
  }
  const uint32_t half = (1u << (dropped - 1)) - 1 + (number.bits >> dropped & 1);
  const uint32_t code = (number.bits - ((127u - bias) << 23) + half) >> dropped;
  return sign | (code < largest ? code : largest);
}

__device__ __forceinline__ uint32_t narrow_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return round_to_code<3, 7, 0x7E>(low) | round_to_code<3, 7, 0x7E>(high) << 8;
#endif
}

__device__ __forceinline__ uint32_t narrow_e5m2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return round_to_code<2, 15, 0x7B>(low) | round_to_code<2, 15, 0x7B>(high) << 8;
#endif
}
