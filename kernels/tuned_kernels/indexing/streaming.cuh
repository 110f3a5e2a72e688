// Accesses to data that a kernel touches once. With STREAM the caches evict it first, which leaves
// them to the tensor that is accessed at random.
#pragma once

#include "packs.cuh"

#ifdef __CUDA_ARCH__
// The built-in type that the cache-hinted intrinsics take for an access of this size.
template <int BYTES>
INLINE auto native_word() {
  if constexpr (BYTES == 1) return u8();
  if constexpr (BYTES == 2) return u16();
  if constexpr (BYTES == 4) return u32();
  if constexpr (BYTES == 8) return u64();
  if constexpr (BYTES == 16) return uint4();
}
#endif

template <bool STREAM, typename T>
INLINE T load_once(const T* from) {
#ifdef __CUDA_ARCH__
  using Native = decltype(native_word<sizeof(T)>());
  if constexpr (STREAM) return bit_cast<T>(__ldcs(reinterpret_cast<const Native*>(from)));
#endif
  return *from;
}

template <bool STREAM, typename T>
INLINE void store_once(T* to, const T& value) {
#ifdef __CUDA_ARCH__
  using Native = decltype(native_word<sizeof(T)>());
  if constexpr (STREAM) return __stcs(reinterpret_cast<Native*>(to), bit_cast<Native>(value));
#endif
  *to = value;
}
