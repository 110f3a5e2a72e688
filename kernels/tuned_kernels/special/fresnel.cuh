// The Fresnel integrals, as C + iS. They are worked out in double precision.
#pragma once

#include "math.cuh"

template <typename T>
struct Fresnel : Math<> {
  using Z = Complex<double>;

  static OUTLINE Z integrals(double x) {
    const double size = fabs(x);
    const Z value = size > 0x1p60 ? Z{0.5, 0.5} : size > 1.25 ? by_fraction(size) : by_series(size);
    return {copysign(value.re, x), copysign(value.im, x)};
  }

 private:
  // x times the sum of (i t)^n / (n! (2n + 1)), where t is the phase.
  static INLINE Z by_series(double x) {
    const double t = PI / 2 * x * x;
    double even = 0, odd = 0;
#pragma unroll
    for (int n = sizeof(T) == 4 ? 18 : 28; n >= 0; n -= 2) {
      even = 1.0 / (2 * n + 1) - even * (t * t) * (1.0 / ((n + 1) * (n + 2)));
      odd = 1.0 / (2 * n + 3) - odd * (t * t) * (1.0 / ((n + 2) * (n + 3)));
    }
    return {x * even, x * t * odd};
  }

  // The continued fraction of erfc on a diagonal of the complex plane, from its tail upwards.
  static INLINE Z by_fraction(double x) {
    const double square = x * x, turn = PI * square;
    Z tail = {};
    for (int n = (sizeof(T) == 4 ? 40 : 130) / square + 6; n > 0; --n) {
      tail = over(2.0 * n * (2 * n - 1), Z{4.0 * n + 1, -turn} - tail);
    }
    // The square is split exactly, so that the phase keeps its digits at any x.
    const double phase = PI / 2 * (fmod(square, 4.0) + fmod(fma(x, x, -square), 4.0));
    return Z{0.5, 0.5} - Z{cos(phase), sin(phase)} * over(x, Z{1, -turn} - tail);
  }

  static INLINE Z over(double numerator, Z z) {
    const double scale = numerator / (z.re * z.re + z.im * z.im);
    return {z.re * scale, -z.im * scale};
  }
};
