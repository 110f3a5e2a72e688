// Uniform, exponential and normal numbers from random bits: 32 for a float, and 64 for a double.
#pragma once

#include "bits.cuh"
#include "math.cuh"
#include "philox.cuh"

// The GPU's one-instruction functions. Their errors move a distribution function by under 2^-20.
struct Rough {
#ifdef __CUDA_ARCH__
  static INLINE float log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static INLINE float sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static INLINE Complex<float> turn(float angle) { return {__cosf(angle), __sinf(angle)}; }
#else
  static float log2(float x) { return Math<>::log2(x); }
  static float sqrt(float x) { return Math<>::sqrt(x); }
  static Complex<float> turn(float angle) { return {Math<>::cos(angle), Math<>::sin(angle)}; }
#endif
};

// In [0, 1).
INLINE float uniform(u32 bits) { return (bits >> 8) * 0x1p-24f; }
INLINE double uniform(u64 bits) { return (bits >> 11) * 0x1p-53; }

// True with probability `chance`, rounded down to a multiple of 2^-32 or 2^-53.
INLINE bool happens(u32 bits, float chance) {
  // `bits` is used outside any branch, or the compiler would draw its block again in each.
  const u32 limit = (chance > 0 && chance < 1 ? chance : 0) * 0x1p32f;
  return (bits < limit) | (chance >= 1);
}
INLINE bool happens(u64 bits, double chance) { return uniform(bits) + 0x1p-53 <= chance; }

// -log(1 - u), which is never 0 or infinite. A float cannot hold 1 - u for a small u, so there the
// series stands in, and both tails keep all 32 bits.
INLINE float exponential(u32 bits) {
  const float u = bits * 0x1p-32f + 0x1p-33f, rest = ~bits * 0x1p-32f + 0x1p-33f;
  const float series = u + u * u * (1.f / 2 + u * (1.f / 3 + u * (1.f / 4)));
  return bits < 1u << 27 ? series : -0.693147181f * Rough::log2(rest);
}
INLINE double exponential(u64 bits) { return -Math<>::log(((~bits >> 12) + 0.5) * 0x1p-52); }

// Two independent standard normal numbers, by the method of Box and Muller.
INLINE Complex<float> normal_pair(u32 first, u32 second) {
  const float radius = Rough::sqrt(2 * exponential(first));
  const auto direction = Rough::turn(i32(second) * float(Math<>::PI * 0x1p-31));
  return {radius * direction.re, radius * direction.im};
}

INLINE Complex<double> normal_pair(u64 first, u64 second) {
  const double radius = Math<>::sqrt(2 * exponential(first)), half_turns = i64(second) * 0x1p-63;
  double sine, cosine;
#ifdef __CUDA_ARCH__
  sincospi(half_turns, &sine, &cosine);
#else
  sine = __builtin_sin(Math<>::PI * half_turns);
  cosine = __builtin_cos(Math<>::PI * half_turns);
#endif
  return {radius * cosine, radius * sine};
}

// The noise of the elements that share a stream. Each function takes one block.
template <typename Real>
struct Noise {
  using Bits = BitsOfSize<sizeof(Real)>;
  static constexpr int COUNT = 16 / sizeof(Real);
  static constexpr double ROOT_HALF = 0.70710678118654752440;

  static INLINE auto bits(Stream stream) { return stream.next<Bits>(); }

  static INLINE auto uniforms(Stream stream) {
    const auto words = bits(stream);
    return unrolled<COUNT>([&](int i) { return uniform(words[i]); });
  }

  static INLINE auto normals(Stream stream) {
    const auto words = bits(stream);
    const auto pair = [&](int i) { return normal_pair(words[2 * i], words[2 * i + 1]); };
    return bit_cast<Array<Real, COUNT>>(unrolled<COUNT / 2>(pair));
  }

  static INLINE auto as_complex(const Array<Real, COUNT>& parts) {
    return bit_cast<Array<Complex<Real>, COUNT / 2>>(parts);
  }

  // For a sampler that cannot say beforehand how much it will draw.
  static INLINE Array<Stream, 1> own(Stream stream) { return {{stream}}; }
};

// Drops the bits that `Stored` lacks, so that rounding cannot carry a number below 1 up to 1.
template <typename Stored, typename T>
INLINE T rounded_down(T value) {
  if constexpr (is_small_float<Stored>) {
    return bit_cast<float>(bit_cast<u32>(value) >> Stored::DROPPED << Stored::DROPPED);
  } else {
    return value;
  }
}
