// Numbers that carry a bound on their own error, and have a range without end.
#pragma once

#include "stirling.cuh"
#include "twofold.cuh"

// (value ± error) * 2^exponent. `slope` is the function's derivative in the same unit, or 0 if that
// is not known. Beside a zero, no relative accuracy is possible, and the slope gives the scale.
struct Estimate : Precisions {
  double value, error, exponent, slope;

  INLINE Estimate(double value, double error = 0, double exponent = 0, double slope = 0)
      : value(value), error(error), exponent(exponent), slope(slope) {}

  static INLINE Estimate unknown() { return not_a_number(); }

  INLINE bool is_within(double tolerance) const {
    return error <= tolerance * (fabs(value) + 0x1p-30 * fabs(slope)) && !is_infinite(value);
  }

  INLINE double rounded() const { return shifted(value, exponent); }

  OUTLINE Estimate operator*(Estimate other) const {
    const Estimate a = normalised(), b = other.normalised();
    const double product = a.value * b.value;
    const double carried = a.error * (fabs(b.value) + b.error) + b.error * fabs(a.value);
    return {product, carried + U * fabs(product), a.exponent + b.exponent,
            a.slope * b.value + b.slope * a.value};
  }

  OUTLINE Estimate operator+(Estimate other) const {
    const Estimate a = normalised(), b = other.normalised();
    const double unit = maximum(a.exponent, b.exponent);
    const double of_a = shifted(1, a.exponent - unit), of_b = shifted(1, b.exponent - unit);
    const double sum = a.value * of_a + b.value * of_b;
    return {sum, a.error * of_a + b.error * of_b + U * fabs(sum), unit};
  }

  INLINE Estimate inverse() const {
    const Estimate a = normalised();
    const double share = a.error / fabs(a.value);
    if (!(share < 0.5)) return unknown();
    return {1 / a.value, (share / (1 - share) + U) / fabs(a.value), -a.exponent};
  }

  // Each function below finds its logarithm in the type N.

  // `parts` is the size of the rounded terms that x was made of.
  template <typename N>
  static OUTLINE Estimate exponential(N x, double parts = 0) {
    if (size(x) > FAR) return {1, 0, copysign(FAR, lead(x))};
    const double twos = rint(lead(x) / log_two().hi);
    const double value = exp((Twofold(x) - log_two() * twos).hi);
    return {value, (3 * U + 8 * ROUNDING<N> * parts) * value, twos};
  }

  template <typename N>
  static OUTLINE Estimate power(Twofold base, Twofold exponent) {
    if (exponent.hi == 0 || (base.hi == 1 && base.lo == 0)) return 1;
    if (base.hi == 0) return {1, 0, copysign(FAR, -exponent.hi)};
    if (size(exponent) > LARGEST || (base.hi < 0 && !exponent.is_whole())) return unknown();
    const N logarithm = log_of(narrowed<N>(base.hi < 0 ? -base : base));
    Estimate found =
        exponential(logarithm * narrowed<N>(exponent), size(exponent) * (1 + size(logarithm)));
    if (base.hi < 0 && is_odd(exponent.hi)) found.value = -found.value;
    return found;
  }

  // 1 / Gamma(x), which has no poles.
  template <typename N>
  static OUTLINE Estimate over_gamma(Twofold x) {
    using Large = Stirling<double>;
    if (!(size(x) <= LARGEST)) return unknown();
    const bool is_reflected = x.hi < -1;
    const Twofold right = is_reflected ? -x + 1 : x;
    N rising = 1;
    double steps = 0;
    for (; right.hi + steps < Large::LARGE; ++steps) rising = rising * narrowed<N>(right, steps);
    const N n = narrowed<N>(right, steps), powers = (n - 0.5) * log_of(n);
    const N logarithm = powers - n + (Large::LOG_ROOT_TWO_PI + Large::error(lead(n)));
    const Estimate product = {lead(rising), (3 * U + 3 * steps * ROUNDING<N>)*size(rising)};
    const Estimate found = product * exponential(-logarithm, size(powers));
    return is_reflected ? sine_of_half_turns(x) * (found * Estimate(PI, U * PI)).inverse() : found;
  }

  // sin(pi x).
  static INLINE Estimate sine_of_half_turns(Twofold x) {
    const double whole = rint(x.hi), rest = (x.hi - whole) + x.lo, sine = sin(PI * rest);
    return {is_odd(whole) ? -sine : sine, 6 * U * fabs(sine) + (rest ? 0x1p-1074 : 0)};
  }

 private:
  // No product of a few gammas and powers of LARGEST arguments comes back from 2^FAR.
  static constexpr double U = ROUNDING<double>, LARGEST = 0x1p36, FAR = 0x1p50;

  static INLINE Twofold log_two() { return {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56}; }
  static INLINE bool is_odd(double whole) { return rint(whole / 2) != whole / 2; }

  static INLINE double shifted(double x, double by) {
    return scaled(x, by > 4096 ? 4096 : by > -4096 ? int(by) : -4096);
  }

  // An exact zero gets the lowest exponent, so that it cannot set the unit of a sum.
  INLINE Estimate normalised() const {
    if (value == 0 && error == 0) return {0, 0, -8 * FAR};
    const int own = exponent_of(fabs(value) + error);
    return {scaled(value, -own), scaled(error, -own), exponent + own, scaled(slope, -own)};
  }

  static INLINE double log_of(double x) { return log(x); }

  // By the series of 2 atanh((m - 1) / (m + 1)), for the mantissa m that is nearest to 1.
  static OUTLINE Twofold log_of(Twofold x) {
    const int twos = exponent_of(x.hi * 0.70710678118654752440);
    const Twofold mantissa = scaled(x, -twos);
    const Twofold ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio;
    Twofold sum = 0;
#pragma unroll 1
    for (double n = 43; n > 0; n -= 2) sum = sum * square + Twofold(2) / n;
    return log_two() * twos + sum * ratio;
  }
};
