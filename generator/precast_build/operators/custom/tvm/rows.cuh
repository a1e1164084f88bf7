// What a fused kernel needs beyond TVM's own code: wide copies, and reductions across threads.
namespace precast {

template <int kCount, typename Element>
__device__ __forceinline__ void copy_elements(Element* to, const Element* from) {
  constexpr int kBytes = kCount * sizeof(Element);
  if constexpr (kBytes > 16) {
    copy_elements<kCount / 2>(to, from);
    copy_elements<kCount / 2>(to + kCount / 2, from + kCount / 2);
  } else if constexpr (kBytes == 16) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  } else if constexpr (kBytes == 8) {
    *reinterpret_cast<uint2*>(to) = *reinterpret_cast<const uint2*>(from);
  } else if constexpr (kBytes == 4) {
    *reinterpret_cast<uint32_t*>(to) = *reinterpret_cast<const uint32_t*>(from);
  } else if constexpr (kBytes == 2) {
    *reinterpret_cast<uint16_t*>(to) = *reinterpret_cast<const uint16_t*>(from);
  } else {
    *to = *from;
  }
}

enum Reducer { kAdd, kMul, kMin, kMax };

template <Reducer kReducer, typename Number>
__device__ __forceinline__ Number combine(Number left, Number right) {
  if constexpr (kReducer == kAdd) return left + right;
  if constexpr (kReducer == kMul) return left * right;
  if constexpr (kReducer == kMin) return min(left, right);
  if constexpr (kReducer == kMax) return max(left, right);
}

// Gives each group of kThreads threads the same total. More than a warp must be the whole block.
// Each reduction of a kernel has its own kNumber and so its own memory, which saves a barrier.
template <Reducer kReducer, int kThreads, int kNumber, typename Number>
__device__ __forceinline__ Number reduce(Number value) {
#pragma unroll
  for (int distance = (kThreads < 32 ? kThreads : 32) / 2; distance; distance /= 2) {
    value = combine<kReducer>(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  if constexpr (kThreads > 32) {
    constexpr int kWarps = kThreads / 32;
    __shared__ Number totals[kWarps];
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
    __syncthreads();
    value = reduce<kReducer, kWarps, kNumber>(totals[threadIdx.x % kWarps]);
  }
  return value;
}

}  // namespace precast
