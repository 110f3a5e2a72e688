// The built-in type in which intrinsics take data of a given size.
#pragma once

#include "base.cuh"

template <int BYTES>
INLINE auto zero_bits() {
  if constexpr (BYTES == 1) return u8();
  if constexpr (BYTES == 2) return u16();
  if constexpr (BYTES == 4) return u32();
  if constexpr (BYTES == 8) return u64();
#ifdef __CUDA_ARCH__
  if constexpr (BYTES == 16) return uint4();
#endif
}

template <int BYTES>
using BitsOfSize = decltype(zero_bits<BYTES>());
