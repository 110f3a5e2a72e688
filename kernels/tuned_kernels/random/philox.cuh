// Philox (Salmon, Moraes, Dror and Shaw, 2011), and the streams that random ops draw from it.
#pragma once

#include "base.cuh"

// The low and the high word.
INLINE Array<u32, 2> wide_product(u32 a, u32 b) {
  u64 product;
#ifdef __CUDA_ARCH__
  // The compiler would find the low word by a multiplication of its own.
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
#else
  product = u64(a) * b;
#endif
  return {{u32(product), u32(product >> 32)}};
}
INLINE Array<u64, 2> wide_product(u64 a, u64 b) { return {{a * b, __umul64hi(a, b)}}; }

// Philox4x32-10 or Philox4x64-10: four random words for each counter.
template <typename Bits>
struct Philox {
  using Block = Array<Bits, 4>;
  using Key = Array<Bits, 2>;

  static INLINE Block block(Block x, Key key) {
    constexpr bool IS_WIDE = sizeof(Bits) == 8;
    constexpr Bits FIRST = IS_WIDE ? 0xD2E7470EE14C6C93 : 0xD2511F53;
    constexpr Bits SECOND = IS_WIDE ? 0xCA5A826395121157 : 0xCD9E8D57;
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const auto first = wide_product(x[0], FIRST), second = wide_product(x[2], SECOND);
      x = {{second[1] ^ x[1] ^ key[0], second[0], first[1] ^ x[3] ^ key[1], first[0]}};
      key[0] += Bits(0x9E3779B97F4A7C15 >> (IS_WIDE ? 0 : 32));
      key[1] += Bits(0xBB67AE8584CAA73B >> (IS_WIDE ? 0 : 32));
    }
    return x;
  }
};

// Each call has 2^48 streams of 2^16 blocks, and an element's place in the result picks its stream.
// The counter's low half is the call's number. That is how PyTorch's own kernels share out one
// generator, so none of them meets these blocks.
struct Stream {
  static constexpr u64 STEP = 1ull << 48;

  u64 key, call, number;

  INLINE Stream other(u64 place) const { return {key, call, place}; }

  // The 128 bits that lie so many blocks `ahead`.
  template <typename Bits>
  INLINE auto block(u64 ahead) const {
    const Array<u64, 2> counter = {{call, number + ahead * STEP}};
    const auto words =
        Philox<u32>::block(bit_cast<Philox<u32>::Block>(counter), bit_cast<Philox<u32>::Key>(key));
    return bit_cast<Array<Bits, 16 / sizeof(Bits)>>(words);
  }

  template <typename Bits = u32>
  INLINE auto next() {
    const auto words = block<Bits>(0);
    number += STEP;
    return words;
  }
};

// In a CUDA graph the key is in memory, where each replay first puts a new one.
struct Seed {
  const u64* key_in_memory;
  u64 key, call;

  INLINE Stream open() const { return {key_in_memory ? *key_in_memory : key, call, 0}; }
};
