// Shared memory whose size is chosen at launch, and copies into it.
#pragma once

#include "base.cuh"

// The block's `Launch.shared_bytes`, aligned to 16.
template <typename T>
INLINE T* dynamic_shared() {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(16) char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
#else
  return reinterpret_cast<T*>(emulator_dynamic_shared());
#endif
}

// Starts a copy from global memory. It passes through no register, so a thread can have any number
// in flight.
template <typename T>
INLINE void stage(T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  if constexpr (alignof(T) >= 4) {
    const u32 to = __cvta_generic_to_shared(shared);
    const u64 from = __cvta_generic_to_global(global);
    if constexpr (sizeof(T) == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from),
                   "n"(sizeof(T)));
    }
    return;
  }
#endif
  *shared = *global;
}

// A barrier, after which all that the block has staged can be read.
INLINE void await_staged() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}
