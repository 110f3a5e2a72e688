// exp(a) = exp(a / 2^s)^(2^s), where s brings the norm to 1 or less. There Taylor's series is exact
// to rounding after 12 terms in float and 18 in double. Each matrix has its own s.
#pragma once

#include "scalars.cuh"

template <typename R>
struct Taylor {
  static constexpr int DEGREE = sizeof(R) == 4 ? 12 : 18;
  int squarings;

  // A norm that is not finite makes every element NaN.
  INLINE explicit Taylor(double norm)
      : squarings(is_finite(norm) && norm > 1 ? exponent_of(norm) + 1 : 0),
        half(two_to<R>(-squarings / 2)),
        rest(two_to<R>(squarings / 2 - squarings) + R(norm - norm)) {}

  template <typename T>
  INLINE T scaled(T element) const {
    return element * half * rest;
  }

 private:
  R half, rest;  // Their product may be too small for R.
};
