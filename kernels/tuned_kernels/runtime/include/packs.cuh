// Moving several elements in one memory access of up to 16 bytes.
#pragma once

#include "base.cuh"

// BYTES of data with no meaning, aligned so that a copy is a single instruction.
template <int BYTES>
struct alignas(BYTES) Word {
  u32 parts[BYTES / 4];
};
template <>
struct alignas(2) Word<2> {
  u16 bits;
};
template <>
struct Word<1> {
  u8 bits;
};

// `from` is aligned to the whole pack.
template <int N, typename T>
INLINE Array<T, N> load_pack(const T* from) {
  const auto word = *reinterpret_cast<const Word<N * sizeof(T)>*>(from);
  return bit_cast<Array<T, N>>(word);
}

template <int N, typename T>
INLINE void store_pack(T* to, const Array<T, N>& pack) {
  *reinterpret_cast<Word<N * sizeof(T)>*>(to) = bit_cast<Word<N * sizeof(T)>>(pack);
}

// `from` has any alignment: this reads the two aligned words that the pack straddles and shifts it
// out of them. The N elements on either side of the pack must be readable.
template <int N, typename T>
INLINE Array<T, N> load_shifted_pack(const T* from) {
  constexpr int BYTES = N * sizeof(T), PARTS = BYTES / 4;
  if constexpr (BYTES < 4) {
    Array<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = from[i];
    return pack;
  } else {
    const u32 skew = reinterpret_cast<u64>(from) % BYTES;
    const auto* words =
        reinterpret_cast<const Word<BYTES>*>(reinterpret_cast<const char*>(from) - skew);
    const Array<Word<BYTES>, 2> both = {{words[0], words[1]}};
    auto window = bit_cast<Array<u32, 2 * PARTS>>(both);
    // A barrel shifter: indexing by `skew` would move the window from registers to local memory.
#pragma unroll
    for (int step = PARTS / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < PARTS + step; ++i) {
        window[i] = skew & (4 * step) ? window[i + step] : window[i];
      }
    }
    Array<u32, PARTS> shifted;
#pragma unroll
    for (int i = 0; i < PARTS; ++i) {
      shifted[i] = sizeof(T) < 4 ? __funnelshift_r(window[i], window[i + 1], 8 * skew) : window[i];
    }
    return bit_cast<Array<T, N>>(shifted);
  }
}

// A store of data that this kernel will not read again. With STREAM the L2 evicts it first, which
// leaves the cache to the inputs.
template <bool STREAM, typename T>
INLINE void store_final(T* to, const T& value) {
#ifdef __CUDA_ARCH__
  if constexpr (STREAM && alignof(T) == 16) {
    const auto word = bit_cast<Word<16>>(value);
    asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(word.parts[0]), "r"(word.parts[1]), "r"(word.parts[2]), "r"(word.parts[3]));
    return;
  }
#endif
  *to = value;
}
