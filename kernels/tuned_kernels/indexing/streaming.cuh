// Accesses to data that a kernel touches once. With STREAM the caches evict it first, which leaves
// them to the tensor that is accessed at random.
#pragma once

#include "bits.cuh"
#include "packs.cuh"

template <bool STREAM, typename T>
INLINE T load_once(const T* from) {
#ifdef __CUDA_ARCH__
  using Native = BitsOfSize<sizeof(T)>;
  if constexpr (STREAM) return bit_cast<T>(__ldcs(reinterpret_cast<const Native*>(from)));
#endif
  return *from;
}

template <bool STREAM, typename T>
INLINE void store_once(T* to, const T& value) {
#ifdef __CUDA_ARCH__
  using Native = BitsOfSize<sizeof(T)>;
  if constexpr (STREAM) return __stcs(reinterpret_cast<Native*>(to), bit_cast<Native>(value));
#endif
  *to = value;
}
