// Facts about each precast_dtype.
#pragma once

#include <cstdint>
#include <iterator>
#include <string_view>

#include "precast.h"

namespace precast {

struct DtypeFacts {
  const char* name;        // in a matmul's format
  const char* array_name;  // of an operand, as in NumPy
  int64_t bits;
};

// Each is at its code.
inline constexpr DtypeFacts kDtypes[] = {
    {"an unknown type", "an unknown type", 8},
    {"float16", "float16", 16},
    {"bfloat16", "bfloat16", 16},
    {"float32", "float32", 32},
    {"int8", "int8", 8},
    {"int32", "int32", 32},
    {"fp8_e4m3", "float8_e4m3fn", 8},
    {"fp8_e5m2", "float8_e5m2", 8},
    {"int4", "int4", 4},
    {"fp8_e8m0", "float8_e8m0fnu", 8},
    {"uint8", "uint8", 8},
    {"int16", "int16", 16},
    {"int64", "int64", 64},
    {"float64", "float64", 64},
    {"bool", "bool", 8},
    {"uint16", "uint16", 16},
    {"uint32", "uint32", 32},
    {"uint64", "uint64", 64},
};
inline constexpr int64_t kDtypeCount = std::size(kDtypes);

constexpr const DtypeFacts& dtype_facts(int64_t dtype) {
  return kDtypes[dtype > 0 && dtype < kDtypeCount ? dtype : 0];
}

constexpr const char* dtype_name(int64_t dtype) { return dtype_facts(dtype).name; }
constexpr int64_t dtype_bits(int64_t dtype) { return dtype_facts(dtype).bits; }

// The code of the type that has this `array_name`, or 0.
constexpr int32_t dtype_of_arrays(std::string_view array_name) {
  for (int32_t dtype = 1; dtype < kDtypeCount; ++dtype) {
    if (array_name == kDtypes[dtype].array_name) return dtype;
  }
  return 0;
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

}  // namespace precast
