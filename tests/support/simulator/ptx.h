// The PTX instructions of the decoder's small kernels, and a hook that has the fake driver run them.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <map>
#include <string>

#include "simulator.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

extern "C" const CUlaunchConfig* fake_imitated_launch();
extern "C" bool fake_is_allocated(CUdeviceptr address, size_t size);

template <typename Number>
Number max(Number left, Number right) {
  return left > right ? left : right;
}
inline int __shfl_sync(unsigned, int value, int, int) { return value; }  // TVM's, which nothing reads
inline uint64_t __cvta_generic_to_shared(const void*) { return 0; }

inline bool has_waited[1024];
inline void await_previous_kernel() { has_waited[threadIdx.x] = true; }

namespace ptx {

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline void* checked(void* address, bool is_allowed) {
  alignas(16) static char nowhere[16];
  simulator::faults += !is_allowed;
  return is_allowed ? address : nowhere;
}
inline void* at(const void* global, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(global);
  return checked(const_cast<void*>(global),
                 has_waited[threadIdx.x] && address % size == 0 && fake_is_allocated(address, size));
}
inline void* at(uint32_t shared, size_t size) {
  return checked(shared_memory + shared,
                 shared % size == 0 && shared + size <= fake_imitated_launch()->sharedMemBytes);
}

template <typename Stored, typename Address, typename... Values>
void ld(Address address, Values&... values) {
  auto* next = static_cast<const Stored*>(at(address, sizeof(Stored) * sizeof...(values)));
  ((values = *next++), ...);
}
template <typename Stored, typename Address, typename... Values>
void st(Address address, Values... values) {
  auto* next = static_cast<Stored*>(at(address, sizeof(Stored) * sizeof...(values)));
  ((*next++ = values), ...);
}
inline void atom_shared_add_u32(uint32_t& d, uint32_t address, uint32_t value) {
  auto& word = *static_cast<uint32_t*>(at(address, 4));
  d = std::exchange(word, word + value);
}
inline void red_shared_add_u32(uint32_t address, uint32_t value) {
  atom_shared_add_u32(value, address, value);
}
inline void prefetch_global_L2(const void* address) {
  simulator::faults += !fake_is_allocated(reinterpret_cast<uintptr_t>(address), 1);
}

inline void bar_sync(uint32_t) { __syncthreads(); }
inline void shfl_sync_idx_b32(uint32_t& d, uint32_t value, uint32_t lane, uint32_t, uint32_t) {
  d = simulator::exchange(value)(lane % 32);
}
inline void shfl_sync_bfly_b32(float& d, float value, uint32_t distance, uint32_t, uint32_t) {
  d = simulator::exchange(value)(threadIdx.x % 32 ^ distance);
}
template <typename Join>
uint32_t reduce(uint32_t value, uint32_t lanes, Join join) {
  const auto offers = simulator::exchange(value);
  simulator::faults += !(lanes >> threadIdx.x % 32 & 1);
  for (int lane = 0; lane < 32; ++lane) value = lanes >> lane & 1 ? join(value, offers(lane)) : value;
  return value;
}
inline void redux_sync_max_u32(uint32_t& d, uint32_t value, uint32_t lanes) {
  d = reduce(value, lanes, max<uint32_t>);
}
inline void ballot(uint32_t& d, bool vote, uint32_t lanes) {
  d = reduce(uint32_t{vote} << threadIdx.x % 32, lanes, std::bit_or());
}
inline void redux_sync_or_b32(uint32_t& d, uint32_t value, uint32_t lanes) {
  d = reduce(value, lanes, std::bit_or());
}

template <typename To, typename From>
void mov_b32(To& d, From a) {
  d = bit_cast<To>(a);
}
inline void bfind_u32(uint32_t& d, uint32_t a) { d = a ? 31 - __builtin_clz(a) : ~0u; }
inline void mul_wide_u32(uint64_t& d, uint32_t a, uint32_t b) { d = uint64_t{a} * b; }
inline void prmt_b32(uint32_t& d, uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  d = 0;
  for (int i = 0; i < 4; ++i) d |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
}

// A GPU's arithmetic gives only this NaN.
inline float result(double value) { return std::isnan(value) ? bit_cast<float>(0x7FFFFFFF) : value; }
inline void add_rn_f32(float& d, float a, float b) { d = result(a + b); }
inline void sub_rn_f32(float& d, float a, float b) { d = result(a - b); }
inline void mul_rn_f32(float& d, float a, float b) { d = result(a * b); }
inline void div_rn_f32(float& d, float a, float b) { d = result(a / b); }
inline void fma_rn_f32(float& d, float a, float b, float c) { d = result(std::fma(a, b, c)); }
inline void max_f32(float& d, float a, float b) { d = a > b || std::isnan(b) ? a : b; }
inline void min_f32(float& d, float a, float b) { d = a < b || std::isnan(b) ? a : b; }
inline void rcp_rn_f32(float& d, float a) { d = result(1 / a); }
inline void rcp_approx_ftz_f32(float& d, float a) { d = result(1 / a); }
inline void rsqrt_approx_f32(float& d, float a) { d = result(1 / std::sqrt(a)); }
inline void ex2_approx_ftz_f32(float& d, float a) { d = result(std::exp2(a)); }
inline void lg2_approx_ftz_f32(float& d, float a) { d = result(std::log2(a)); }
inline void cvt_rni_s32_f32(int32_t& d, float a) {
  d = std::isnan(a) ? 0 : std::clamp<double>(std::nearbyint(a), INT32_MIN, INT32_MAX);
}
inline void cvt_rni_u32_f32(uint32_t& d, float a) {
  d = std::isnan(a) ? 0 : std::clamp<double>(std::nearbyint(a), 0, UINT32_MAX);
}

template <typename Half>
double half_of(uint32_t word, int half) {
  return float(bit_cast<Half>(uint16_t(word >> 16 * half)));
}
template <typename Half, typename Compute>
uint32_t pair(Compute compute) {
  const auto bits = [&](int half) { return bit_cast<uint16_t>(Half(float(compute(half)))); };
  return bits(0) | uint32_t{bits(1)} << 16;
}
using F16 = __half;
using BF16 = __nv_bfloat16;
inline void cvt_f32_f16(float& d, uint16_t a) { d = half_of<F16>(a, 0); }
inline void cvt_rn_f16x2_f32(uint32_t& d, float high, float low) {
  d = pair<F16>([&](int half) { return half ? high : low; });
}
inline void cvt_rn_bf16x2_f32(uint32_t& d, float high, float low) {
  d = pair<BF16>([&](int half) { return half ? high : low; });
}
inline void add_rn_f16x2(uint32_t& d, uint32_t a, uint32_t b) {
  d = pair<F16>([&](int half) { return half_of<F16>(a, half) + half_of<F16>(b, half); });
}
inline void mul_rn_f16x2(uint32_t& d, uint32_t a, uint32_t b) {
  d = pair<F16>([&](int half) { return half_of<F16>(a, half) * half_of<F16>(b, half); });
}
inline void fma_rn_bf16x2(uint32_t& d, uint32_t a, uint32_t b, uint32_t c) {
  const auto of = half_of<BF16>;
  d = pair<BF16>([&](int half) { return of(a, half) * of(b, half) + of(c, half); });
}

// The fake driver gives a float as its 32 bits.
template <typename... Parameters>
void call(void (*kernel)(Parameters...), const int64_t* next) {
  has_waited[threadIdx.x] = false;
  std::apply(kernel, std::tuple<Parameters...>{bit_cast<Parameters>(*next++)...});
}

inline std::map<std::string, void (*)(const int64_t*)> kernels;

}  // namespace ptx

extern "C" bool simulate(const char* name, const int64_t* arguments, int, int threads) {
  const CUlaunchConfig& launch = *fake_imitated_launch();
  blockDim = {unsigned(threads), 1, 1};
  simulator::body = [&] { ptx::kernels.at(name)(arguments); };
  simulator::faults = 0;
  for (blockIdx.x = 0; blockIdx.x < launch.gridDimX; ++blockIdx.x) {
    simulator::run_cluster(0, 1, launch.sharedMemBytes);
  }
  if (simulator::faults) std::fprintf(stderr, "%s had %d faults\n", name, simulator::faults);
  return simulator::faults;
}
