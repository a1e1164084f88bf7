// Stands in for CUTLASS's header of this name: cp.async, which here completes at once.
#pragma once

#include "cutlass/arch/cache_operation.h"
#include "cutlass/arch/memory.h"
#include "cutlass/complex.h"

namespace cutlass::arch {

template <int kBytes, CacheOperation::Kind = CacheOperation::Always>
struct cp_async_zfill {
  cp_async_zfill(void* to, const void* from, bool valid) {
    std::memset(to, 0, kBytes);
    if (valid && simulator::may_read(from, kBytes)) std::memcpy(to, from, kBytes);
  }
};

template <int kBytes, CacheOperation::Kind = CacheOperation::Always>
struct cp_async {
  cp_async(void* to, const void* from, bool valid) {
    if (valid) cp_async_zfill<kBytes>(to, from, valid);
  }
};

template <typename Vector>
void shared_load(Vector& to, const void* from) {
  std::memcpy(&to, from, sizeof to);
}

inline void cp_async_fence() {}
template <int kPending>
void cp_async_wait() {}

}  // namespace cutlass::arch
