// The words of a counter-based generator. Block n is a function of the key and of counter + n, so a
// thread makes `rounds` blocks, a block of threads apart, and needs nothing from the others.
#include "packs.cuh"
#include "philox.cuh"

// Threefry4x32-20 or Threefry4x64-20, from the same paper as Philox.
template <typename Bits>
struct Threefry {
  using Block = Array<Bits, 4>;
  using Key = Array<Bits, 4>;

  static INLINE Block block(Block x, Key key) {
    constexpr int WIDTH = 8 * sizeof(Bits);
    constexpr int NARROW[] = {10, 26, 11, 21, 13, 27, 23, 5, 6, 20, 17, 11, 25, 10, 18, 20};
    constexpr int WIDE[] = {14, 16, 52, 57, 23, 40, 5, 37, 25, 33, 46, 12, 58, 22, 32, 32};
    const Bits parity =
        Bits(0x1BD11BDAA9FC1A22 >> (64 - WIDTH)) ^ key[0] ^ key[1] ^ key[2] ^ key[3];
    const Bits keys[] = {key[0], key[1], key[2], key[3], parity};
    const auto inject = [&](int number) {
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] += keys[(number + i) % 5];
      x[3] += number;
    };
    const auto mix = [&](Bits& sum, Bits& turned, int step) {
      const int distance = WIDTH == 32 ? NARROW[step % 16] : WIDE[step % 16];
      sum += turned;
      turned = (turned << distance | turned >> (WIDTH - distance)) ^ sum;
    };
    inject(0);
#pragma unroll
    for (int round = 0; round < 20; ++round) {
      mix(x[0], x[round % 2 ? 3 : 1], 2 * round);
      mix(x[2], x[round % 2 ? 1 : 3], 2 * round + 1);
      if (round % 4 == 3) inject(round / 4 + 1);
    }
    return x;
  }
};

template <typename Bits>
INLINE Array<Bits, 4> advanced(const Array<Bits, 4>& counter, u64 steps) {
  auto words = bit_cast<Array<u64, sizeof(Bits) / 2>>(counter);
#pragma unroll
  for (int i = 0; i < sizeof(Bits) / 2; ++i) {
    words[i] += steps;
    steps = words[i] < steps;
  }
  return bit_cast<Array<Bits, 4>>(words);
}

template <typename Generator, typename Bits>
__global__ void __launch_bounds__(256)
    count_blocks(Bits* out, u64 count, u32 rounds, typename Generator::Key key,
                 typename Generator::Block counter) {
  constexpr int PACK = 16 / sizeof(Bits);
  u64 number = u64(blockIdx.x) * blockDim.x * rounds + threadIdx.x;
#pragma unroll 1
  for (; rounds && 4 * number < count; --rounds, number += blockDim.x) {
    const auto words = Generator::block(advanced(counter, number), key);
    if (4 * number + 4 <= count) {
      const auto packs = bit_cast<Array<Array<Bits, PACK>, 4 / PACK>>(words);
#pragma unroll
      for (int i = 0; i < 4 / PACK; ++i) store_pack(out + 4 * number + PACK * i, packs[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (4 * number + i < count) out[4 * number + i] = words[i];
      }
    }
  }
}
