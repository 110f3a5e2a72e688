// The arithmetic that linear algebra needs, spelt alike for real and complex numbers.
#pragma once

#include "math.cuh"

using M = Math<>;

template <typename T>
INLINE auto real_part(T x) {
  if constexpr (is_complex<T>) {
    return x.re;
  } else {
    return x;
  }
}

template <typename T>
using Real = decltype(real_part(T{}));

template <typename T>
INLINE Real<T> imaginary_part(T x) {
  if constexpr (is_complex<T>) return x.im;
  return 0;
}

template <typename R>
INLINE Complex<R> operator*(Complex<R> x, R factor) {
  return {x.re * factor, x.im * factor};
}

template <typename T>
INLINE T over(T x, Real<T> divisor) {
  if constexpr (is_complex<T>) {
    return {x.re / divisor, x.im / divisor};
  } else {
    return x / divisor;
  }
}

template <typename T>
INLINE Real<T> squared(T x) {
  return real_part(x * M::conjugate(x));
}

// The larger part of a number, which cannot overflow as its modulus can.
template <typename T>
INLINE Real<T> extent(T x) {
  if constexpr (is_complex<T>) return M::maximum(M::fabs(x.re), M::fabs(x.im));
  return M::fabs(real_part(x));
}

template <typename T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

INLINE int ceil_div(int count, int size) { return (count + size - 1) / size; }
INLINE int ceil_log2(int count) { return count > 1 ? 32 - __clz(count - 1) : 0; }

template <typename R>
struct Format {
  static constexpr int MANTISSA = sizeof(R) == 4 ? 23 : 52, BIAS = sizeof(R) == 4 ? 127 : 1023;
  static constexpr R EPSILON = R(1) / (1ll << MANTISSA);
};

// Magnitudes have the order of their bits, in which NaN is the largest.
INLINE i32 bits_of(float magnitude) { return bit_cast<u32>(magnitude) & ~0u >> 1; }
INLINE i64 bits_of(double magnitude) { return bit_cast<u64>(magnitude) & ~0ull >> 1; }

template <typename R>
INLINE bool is_finite(R x) {
  return bits_of(x) >> Format<R>::MANTISSA <= 2 * Format<R>::BIAS;
}

// The nearest exponent for which both the power of two and its reciprocal are normal numbers.
template <typename R>
INLINE int held_exponent(i64 exponent) {
  return larger<i64>(1 - Format<R>::BIAS, smaller<i64>(exponent, Format<R>::BIAS - 1));
}

template <typename R>
INLINE int exponent_of(R x) {
  return held_exponent<R>((bits_of(x) >> Format<R>::MANTISSA) - Format<R>::BIAS);
}

template <typename R>
INLINE R two_to(int exponent) {
  return bit_cast<R>(decltype(bits_of(R{}))(exponent + Format<R>::BIAS) << Format<R>::MANTISSA);
}

// The power of two that brings `largest` near 1, so that squares neither overflow nor vanish.
template <typename R>
INLINE R unit_scale(R largest) {
  return two_to<R>(-exponent_of(largest));
}

struct Largest {
  template <typename T>
  static INLINE T combine(T a, T b) {
    return M::maximum(a, b);
  }
};

struct Smallest {
  template <typename T>
  static INLINE T combine(T a, T b) {
    return smaller(a, b);
  }
};
