// Facts about each precast_dtype.
#pragma once

#include <cstdint>

#include "precast.h"

namespace precast {

// As in a pack, and in Python.
constexpr const char* dtype_name(int64_t dtype) {
  switch (dtype) {
    case PRECAST_FLOAT16: return "float16";
    case PRECAST_BFLOAT16: return "bfloat16";
    case PRECAST_FLOAT32: return "float32";
    case PRECAST_INT8: return "int8";
    case PRECAST_INT32: return "int32";
    case PRECAST_FLOAT8_E4M3: return "fp8_e4m3";
    case PRECAST_FLOAT8_E5M2: return "fp8_e5m2";
    case PRECAST_INT4: return "int4";
    case PRECAST_FLOAT8_E8M0: return "fp8_e8m0";
    default: return "an unknown type";
  }
}

constexpr bool is_16_bit_float(int64_t dtype) {
  return dtype == PRECAST_FLOAT16 || dtype == PRECAST_BFLOAT16;
}

constexpr bool is_wide_float(int64_t dtype) {
  return is_16_bit_float(dtype) || dtype == PRECAST_FLOAT32;
}

constexpr bool is_integer_result(int64_t dtype) {
  return dtype == PRECAST_INT32 || dtype == PRECAST_INT8;
}

constexpr int64_t dtype_bits(int64_t dtype) {
  if (dtype == PRECAST_FLOAT32 || dtype == PRECAST_INT32) return 32;
  return is_16_bit_float(dtype) ? 16 : dtype == PRECAST_INT4 ? 4 : 8;
}

}  // namespace precast
