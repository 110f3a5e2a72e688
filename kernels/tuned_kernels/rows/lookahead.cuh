// Keeping memory busy while a block finds its row's statistics, on Hopper.
#pragma once

#include "base.cuh"

// Blocks take a dense tensor in order, about a `share` of bytes each. Each asks L2 for the share of
// a later one, which starts `lead` bytes on. With no `share`, nothing is asked for.
struct Lookahead {
  const char* data;
  u64 bytes;
  u32 share, lead;

  INLINE void request() const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    const u64 start = u64(blockIdx.x) * share + lead;
    if (threadIdx.x == 0 && share && start + share <= bytes) {
      const u64 from = __cvta_generic_to_global(data + start) & ~u64(15);
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(share));
    }
#endif
  }
};
