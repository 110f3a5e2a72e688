// The words of xoshiro256** (Blackman and Vigna, 2018). Its state is linear over GF(2), so a jump
// of any length is a polynomial in the step, and costs 256 steps. That is too dear to leap with: a
// thread jumps once, a hexadecimal digit at a time, and makes a run of `rounds` neighbouring words.
// A warp turns its runs in shared memory, so as to store whole lines.
#include "base.cuh"

struct Xoshiro {
  Array<u64, 4> s;

  static INLINE u64 turned(u64 x, int distance) { return x << distance | x >> (64 - distance); }

  INLINE u64 next() {
    const u64 word = turned(s[1] * 5, 7) * 9, shifted = s[1] << 17;
    s[2] ^= s[0];
    s[3] ^= s[1];
    s[1] ^= s[2];
    s[0] ^= s[3];
    s[2] ^= shifted;
    s[3] = turned(s[3], 45);
    return word;
  }

  INLINE void jump(const u32* polynomial) {
    Array<u64, 4> sum = {};
#pragma unroll 1
    for (int part = 0; part < 8; ++part) {
      const u32 terms = polynomial[part];
#pragma unroll 8
      for (int bit = 0; bit < 32; ++bit, next()) {
        const u64 mask = -u64(terms >> bit & 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] ^= s[i] & mask;
      }
    }
    s = sum;
  }
};

// `jumps[place][digit]` is the polynomial for digit * 16^place steps. `rounds` is a multiple of 16.
template <typename Bits>
__global__ void __launch_bounds__(256)
    run_xoshiro256(Bits* out, u64 count, u32 rounds, Xoshiro generator, const u32* jumps) {
  constexpr int LINE = 16;
  __shared__ Bits shared_lines[256][LINE + 1];
  const u32 lane = threadIdx.x % WARP, first_lane = threadIdx.x - lane;
  const u64 warp_start = (u64(blockIdx.x) * blockDim.x + first_lane) * rounds;
  if (warp_start >= count) return;
  for (u64 steps = warp_start + lane * rounds; steps; steps /= 16, jumps += 16 * 8) {
    if (steps % 16) generator.jump(jumps + steps % 16 * 8);
  }
  for (u32 done = 0; done < rounds && warp_start + done < count; done += LINE) {
#pragma unroll
    for (int i = 0; i < LINE; ++i) shared_lines[threadIdx.x][i] = generator.next();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LINE; ++i) {
      const u32 run = i * (WARP / LINE) + lane / LINE;
      const u64 number = warp_start + run * rounds + done + lane % LINE;
      if (number < count) out[number] = shared_lines[first_lane + run][lane % LINE];
    }
    __syncwarp();
  }
}
