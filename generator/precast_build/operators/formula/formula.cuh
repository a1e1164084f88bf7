// What the kernels of formulas call.
#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdint.h>

namespace formula {

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// As `assert` does, but without the path of the source.
__device__ inline void stop() {
  __assert_fail("an input of a Precast model is bad: call the model outside the graph to see why",
                "model", 0, "check");
}

// Elements that are loaded or stored together.
template <typename Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Run {
  Element items[kCount];
};

template <int kCount, typename Value, typename Element>
__device__ __forceinline__ void load(Value* values, const Element* address) {
  const auto run = *reinterpret_cast<const Run<Element, kCount>*>(address);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = Value(run.items[i]);
}

template <int kCount, typename Value, typename Element>
__device__ __forceinline__ void store(const Value* values, Element* address) {
  Run<Element, kCount> run;
#pragma unroll
  for (int i = 0; i < kCount; ++i) run.items[i] = Element(values[i]);
  *reinterpret_cast<Run<Element, kCount>*>(address) = run;
}

template <typename Value>
__device__ __forceinline__ Value add(Value left, Value right) {
  return left + right;
}

template <typename Value>
__device__ __forceinline__ Value maximum(Value left, Value right) {
  return left > right || left != left ? left : right;
}

template <typename Value>
__device__ __forceinline__ Value minimum(Value left, Value right) {
  return left < right || left != left ? left : right;
}

#ifdef __CUDA_ARCH__
__device__ __forceinline__ float maximum(float left, float right) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
  return left;
}

__device__ __forceinline__ float minimum(float left, float right) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
  return left;
}
#endif

template <typename Value>
__device__ __forceinline__ Value quotient(Value dividend, Value divisor) {
  return divisor == -1 ? -dividend : dividend / (divisor == 0 ? 1 : divisor);
}

// For sizes, whose divisors are positive.
__device__ __forceinline__ int floor_quotient(int dividend, int divisor) {
  return dividend / divisor - (dividend % divisor < 0);
}

__device__ __forceinline__ int floor_remainder(int dividend, int divisor) {
  return dividend - floor_quotient(dividend, divisor) * divisor;
}

__device__ __forceinline__ float activate(int code, float value) {
  apply_function(code, value, 1);
  return value;
}

// Gives every thread of a team the result of joining their values. A team is a part of a warp,
// or else the whole block.
template <int kTeam, typename Value, typename Join>
__device__ __forceinline__ Value across_team(Value value, Join join) {
#pragma unroll
  for (int distance = (kTeam < 32 ? kTeam : 32) / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(~0u, value, distance));
  }
  if constexpr (kTeam > 32) {
    __shared__ Value of_warps[kTeam / 32];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < kTeam / 32; ++warp) value = join(value, of_warps[warp]);
    __syncthreads();
  }
  return value;
}

}  // namespace formula
