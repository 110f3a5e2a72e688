// The Airy functions and their derivatives, in double precision. Far from 0 they have asymptotic
// series. Nearer, Taylor steps follow y'' = x y, in a direction in which errors do not grow.
#pragma once

#include "math.cuh"

template <typename T>
struct Airy : Math<> {
  struct Point {
    double value, slope;
  };

  static OUTLINE Point ai(double x) {
    if (x >= FAR) return far_right(x, -1);
    if (x > 1) return follow({1.1047532552898685934e-10, -3.5206336767389236366e-10}, FAR, x);
    if (x > -FAR) return follow({0.35502805388781723926, -0.25881940379280679841}, 0, x);
    return far_left(-x, 0);
  }

  static OUTLINE Point bi(double x) {
    if (x >= FAR) return far_right(x, 1);
    if (x > -FAR) return follow({0.61492662744600073515, 0.44828835735382635791}, 0, x);
    return far_left(-x, 1);
  }

 private:
  static constexpr double FAR = 10, OVER_ROOT_PI = 0.56418958354775628695;
  // Beyond this, a double holds the phase to less than a float's precision.
  static constexpr double FARTHEST = 0x1p18;
  static constexpr int TERMS = sizeof(T) == 4 ? 16 : 24;

  // Steps are halves, so that each but the last starts and ends at an exact place.
  static INLINE Point follow(Point at, double x, double end) {
    while (x != end) {
      const double h = fabs(end - x) > 0.5 ? copysign(0.5, end - x) : end - x;
      // Each term is a coefficient times h^(n - 1), for the last three n.
      double earliest = at.value, earlier = at.slope, last = x * h * at.value / 2;
      double sum = earlier + last, slope = earlier + 2 * last, pull = h * h;
#pragma unroll
      for (int n = 3; n <= TERMS; ++n) {
        const double term = (x * h * h * earlier + pull * earliest) * (1.0 / (n * (n - 1)));
        earliest = earlier, earlier = last, last = term, pull = h * h * h;
        sum += term, slope += n * term;
      }
      at = {at.value + h * sum, slope};
      x = fabs(end - x) > 0.5 ? x + h : end;
    }
    return at;
  }

  // The sums of u(k) w^k and v(k) w^k, with the coefficients of DLMF 9.7.2.
  template <typename W>
  static INLINE Both<W> series(W w) {
    W term = convert<W>(1), of_value = term, of_slope = term;
#pragma unroll 1
    for (int k = 1; k <= TERMS; ++k) {
      term = term * w * convert<W>((6.0 * k - 5) * (6 * k - 1) / (72 * k));
      of_value = of_value + term;
      of_slope = of_slope + term * convert<W>((6.0 * k + 1) / (1 - 6 * k));
    }
    return {of_value, of_slope};
  }

  static INLINE Point far_right(double x, double sign) {
    x = minimum(x, 200.0);  // All four are out of range by then.
    const double root = sqrt(x), zeta = 2 * x * root / 3, half = exp(sign * zeta / 2);
    const auto [of_value, of_slope] = series(sign / zeta);
    const double scale = half * (sign > 0 ? OVER_ROOT_PI : OVER_ROOT_PI / 2), fourth = sqrt(root);
    return {scale * of_value / fourth * half, sign * scale * of_slope * fourth * half};
  }

  // Ai - i Bi turns as exp(i (zeta - pi / 4)). A NaN ends here too.
  static INLINE Point far_left(double z, bool is_bi) {
    using Z = Complex<double>;
    if (!(z <= FARTHEST)) return {(z - z) / (z - z), (z - z) / (z - z)};
    const double root = sqrt(z), zeta = 2 * z * root / 3, fourth = sqrt(root);
    const double sine = sin(zeta), cosine = cos(zeta), scale = OVER_ROOT_PI / sqrt(2.0);
    const Z turn = {scale * (cosine + sine), scale * (sine - cosine)};
    const auto [of_value, of_slope] = series(Z{0, -1 / zeta});
    const Z value = turn * of_value, slope = turn * of_slope;
    return {(is_bi ? -value.im : value.re) / fourth, (is_bi ? slope.re : slope.im) * fourth};
  }
};
