// Ways to combine plain values, beside `Sum` and `Product`.
#pragma once

#include "collectives.cuh"
#include "math.cuh"

// The largest or the smallest value. NaN wins.
template <bool LARGEST>
struct Extreme {
  template <typename T>
  static INLINE T identity() {
    if constexpr (is_float<T>) {
      return bit_cast<float>(LARGEST ? 0xff800000u : 0x7f800000u);
    } else {
      const T lowest = u64(1) << (8 * sizeof(T) - 1);
      return LARGEST ? lowest : ~lowest;
    }
  }

  template <typename T>
  static INLINE T combine(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same_type<T, float>) {
      if constexpr (LARGEST) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      if constexpr (!LARGEST) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return LARGEST ? Math<>::maximum(a, b) : Math<>::minimum(a, b);
  }
};

using Largest = Extreme<true>;

// Of values that are 0 or 1.
template <bool ALL>
struct Logical {
  template <typename T>
  static INLINE T identity() {
    return ALL;
  }
  template <typename T>
  static INLINE T combine(T a, T b) {
    return ALL ? a & b : a | b;
  }
};

// A pack in the type that it is computed in. Element by element, a bfloat16 takes two instructions.
template <typename T, typename Element, int N>
INLINE Array<T, N> widened(const Array<Element, N>& pack) {
#ifdef __CUDA_ARCH__
  if constexpr (same_type<Element, BFloat16> && same_type<T, float> && N % 2 == 0) {
    const auto pairs = bit_cast<Array<u32, N / 2>>(pack);
    return unrolled<N>([&](int i) {
      float value;
      if (i % 2)
        asm("and.b32 %0, %1, 0xffff0000;" : "=f"(value) : "r"(pairs[i / 2]));
      else
        asm("shl.b32 %0, %1, 16;" : "=f"(value) : "r"(pairs[i / 2]));
      return value;
    });
  }
#endif
  return unrolled<N>([&](int i) { return convert<T>(pack[i]); });
}

// As a tree, which has shorter dependencies and less rounding error than a chain.
template <typename Op, typename T, int N>
INLINE T fold(Array<T, N> values) {
#pragma unroll
  for (int step = 1; step < N; step *= 2) {
#pragma unroll
    for (int i = 0; i + step < N; i += 2 * step)
      values[i] = Op::combine(values[i], values[i + step]);
  }
  return values[0];
}

// exp(x), for a sum whose largest term is 1. ROUGH takes the GPU's one-instruction exp2, which adds
// an error of |x| epsilons and flushes subnormal results.
template <bool ROUGH, typename T>
INLINE T exp_of_difference(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (ROUGH) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
  }
#endif
  return Math<ROUGH>::exp(x);
}
