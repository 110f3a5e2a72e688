// Roots of unity, good to about an ulp at any length, with no table in memory.
//
// An angle is a `Phase`: a fraction of a turn in 64-bit fixed point. Whole turns overflow away, so
// the range is reduced exactly, and only what is left of a quarter turn is ever rounded.
#pragma once

#include "numbers.cuh"

using Phase = u64;

// 1/n of a turn, to 128 bits, so that even a 64-bit multiple of it is a good `Phase`.
struct Fraction {
  u64 high, low;

  template <typename Real, typename Count>
  INLINE Phase times(Count count) const {
    if constexpr (sizeof(Real) == 4 && sizeof(Count) == 4) return count * high;
    return count * high + __umul64hi(count, low);
  }
};

// 1/N! - s/(N + 2)! + s^2/(N + 4)! - ..., as far as the term of LAST!.
template <int N, int LAST, typename Real>
INLINE constexpr Real alternating_series(Real s, double coefficient = 1) {
  if constexpr (N + 2 > LAST) {
    return Real(coefficient);
  } else {
    const double next = -coefficient / ((N + 1) * (N + 2));
    return Real(coefficient) + s * alternating_series<N + 2, LAST>(s, next);
  }
}

// exp(-2 pi i phase), for the part of a phase that is beyond its nearest quarter turn.
template <typename Real>
INLINE constexpr Complex<Real> near_root(Phase phase) {
  constexpr double QUARTER_TURN = 1.57079632679489661923;
  constexpr int DEGREE = sizeof(Real) == 4 ? 10 : 17;  // Enough within an eighth of a turn.
  const Real x = sizeof(Real) == 4 ? Real(i32(phase >> 30)) * Real(QUARTER_TURN * 0x1p-32)
                                   : Real(i64(phase << 2)) * Real(QUARTER_TURN * 0x1p-64);
  const Real s = x * x;
  const Real sin = x + x * s * alternating_series<3, DEGREE>(s, -1.0 / 6);
  return {alternating_series<0, DEGREE>(s), -sin};
}

// exp(-2 pi i phase)
template <typename Real>
INLINE constexpr Complex<Real> root(Phase phase) {
  const u32 quarters = (u32(phase >> 32) + (1u << 29)) >> 30;
  const Complex<Real> near = near_root<Real>(phase);
  const Real re = quarters & 1 ? near.im : near.re, im = quarters & 1 ? -near.re : near.im;
  return {quarters & 2 ? -re : re, quarters & 2 ? -im : im};
}

// All N of the Nth roots, for the compiler to work out.
template <typename Real, int N>
INLINE constexpr Array<Complex<Real>, N> roots_of_unity() {
  Array<Complex<Real>, N> roots = {};
  for (int k = 0; k < N; ++k) {
    const Complex<double> exact = root<double>(~Phase(0) / N * k);
    roots.items[k] = {Real(exact.re), Real(exact.im)};
  }
  return roots;
}
