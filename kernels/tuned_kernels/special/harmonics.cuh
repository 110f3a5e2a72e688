// Legendre functions of whole degree and order, and the spherical harmonics.
#pragma once

#include "twofold.cuh"

template <typename T>
struct Harmonics : Precisions {
  static constexpr double HIGHEST_DEGREE = 1 << 17;

  // The divisor of (n - m)! P(n, m). It gives P(n, m), ±P(n, -m), or a harmonic.
  enum class Divisor { lower_factorial, upper_factorial, geometric_mean };

  // For 0 <= m <= n, and one of the factorials. If m is not 0, |x| is at most 1.
  static INLINE double legendre(int n, int m, double x, Divisor divisor) {
    if (is_short(n)) {
      const double sine = m ? sqrt((1 - x) * (1 + x)) : 1;
      if (n > HIGHEST_UNSCALED || fabs(x) > 1) return recurrence(n, m, x, sine, divisor);
      return unscaled(n, m, x, sine, divisor == Divisor::upper_factorial);
    }
    const Twofold sine = m ? (Twofold::sum(1, -x) * Twofold::sum(1, x)).root() : 1;
    return recurrence<Twofold>(n, m, x, sine, divisor);
  }

  static OUTLINE Complex<T> spherical(double n, double m, double polar, double azimuth) {
    const double order = fabs(m), nan = not_a_number();
    if (n != rint(n) || m != rint(m) || polar - polar != azimuth - azimuth) return {T(nan), T(nan)};
    if (order > n) return {};
    if (n > HIGHEST_DEGREE) return {T(nan), T(nan)};
    const double sine = fabs(sin(polar)), cosine = cos(polar);
    double height;
    if (is_short(n)) {
      height = recurrence(n, order, cosine, sine, Divisor::geometric_mean);
    } else {
      // The smaller of the two has the angle's digits, and gives the larger.
      const bool is_near_pole = sine < fabs(cosine);
      const double less = is_near_pole ? sine : cosine;
      const Twofold more = (-Twofold::product(less, less) + 1).root();
      const Twofold x = is_near_pole ? more * copysign(1.0, cosine) : less;
      height = recurrence(n, order, x, is_near_pole ? less : more, Divisor::geometric_mean);
    }
    if (m < 0 && int(order) % 2) height = -height;

    // With its rounding error, the phase keeps its digits at any order.
    const Twofold phase = Twofold::product(m, azimuth);
    Complex<double> turn = {cos(phase.hi), sin(phase.hi)};
    if (phase.lo != 0) turn = turn * Complex<double>{cos(phase.lo), sin(phase.lo)};
    return {T(height * turn.re), T(height * turn.im)};
  }

 private:
  // Up to this degree, (2n)! fits in a double, and what underflows there is zero as a float.
  static constexpr int HIGHEST_UNSCALED = 64;

  // Whether doubles will do. Near a pole, the recurrence loses twice the bits of n.
  static INLINE bool is_short(double n) { return sizeof(T) == 4 && n <= 1024; }

  // `recurrence` where nothing needs rescaling, which takes less than half the arithmetic.
  static INLINE double unscaled(int n, int m, double x, double sine, bool is_over_upper) {
    double value = 1, before = 0, below = 1, odd = 1;
#pragma unroll 1
    for (int l = 0; l < m; ++l, odd += 2) {
      value *= sine * -odd;
      if (is_over_upper) below *= odd * (odd + 1);
    }
    double weight = 0, factor = is_over_upper ? odd : 1;
#pragma unroll 2
    for (int l = m; l < n; ++l, weight += odd, odd += 2, ++factor) {
      const double next = x * odd * value - before * weight;
      before = value, value = next, below *= factor;
    }
    return value / below;
  }

  // (l - m)! P(l, m) has a recurrence in l with whole coefficients, so no step divides.
  template <typename N>
  static OUTLINE double recurrence(int n, int m, N x, N sine, Divisor divisor) {
    N value = 1, before = 0, below = 1;
    int exponent = 0, exponent_below = 0;
    if (!is_moderate(lead(sine))) {
      const int own = exponent_of(lead(sine));
      sine = scaled(sine, -own), exponent = m * own;
    }
    if (size(x) > 0x1p100) {  // Only the leading term counts.
      const double finite = copysign(minimum(size(x), 0x1p1023 * (2 - 0x1p-52)), lead(x));
      const int own = exponent_of(finite) - 100;
      x = scaled(finite, -own), exponent = n * own;
    }
    const bool has_lower = divisor != Divisor::upper_factorial;
    const bool has_upper = divisor != Divisor::lower_factorial;
    const auto rescale = [&] {
      if (const double larger = size(value) + size(before); larger > 0x1p500 || larger < 0x1p-500) {
        const int own = exponent_of(larger);
        value = scaled(value, -own), before = scaled(before, -own), exponent += own;
      }
      if (lead(below) > 0x1p500) below = below * 0x1p-500, exponent_below += 500;
    };
    for (double odd = 1; odd < 2 * m; odd += 2) {
      value = value * sine * -odd;
      if (has_upper) below = below * (odd * (odd + 1));
      rescale();
    }
    for (double lower = 0, upper = 2 * m; lower < n - m;) {
      const N next = x * (lower + upper + 1) * value - before * (lower * upper);
      before = value, value = next, ++lower, ++upper;
      below = below * ((has_lower ? lower : 1) * (has_upper ? upper : 1));
      rescale();
    }
    // A subnormal x gives a subnormal value, which must not lose more digits.
    const int own = exponent_of(lead(value));
    const double top = scaled(lead(value), -own);
    if (divisor != Divisor::geometric_mean) {
      return scaled(top / lead(below), exponent + own - exponent_below);
    }
    const double share = sqrt((2 * n + 1) / (4 * PI * lead(below)));
    return scaled(top * share, exponent + own - exponent_below / 2);
  }
};
