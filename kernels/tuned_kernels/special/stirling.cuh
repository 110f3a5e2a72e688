// Ratios of gamma functions, arranged so that large arguments do not cancel (Loader, 2000).
#pragma once

#include "math.cuh"

template <typename T>
struct Stirling : Math<> {
  static constexpr T LARGE = 10, LOG_ROOT_TWO_PI = 0.91893853320467274178;

  // log(n!) less Stirling's approximation to it, for n >= LARGE.
  static INLINE T error(T n) {
    const T r = 1 / n;
    return r * series(r * r, 0).value;
  }

  // k log(k / mean) + excess, where the caller knows `excess` = mean - k accurately.
  static INLINE T deviance(T k, T mean, T excess) {
    const T v = excess / 2 / (k / 2 + mean / 2), square = v * v;
    if (fabs(v) > 0.2) return excess - k * log(mean / k);
    T sum = 0;
#pragma unroll
    for (int n = 25; n >= 3; n -= 2) sum = square * (sum + T(1) / n);
    return v * (excess - k * (2 * sum));
  }

  // log(mean^k exp(-mean) / k!), for any real k >= 0.
  static INLINE T log_poisson(T k, T mean, T excess) {
    if (k < LARGE) return k * log(mean) - mean - lgamma(k + 1);
    return -deviance(k, mean, excess) - error(k) - log(k) / 2 - LOG_ROOT_TWO_PI;
  }

  static INLINE T log_poisson(T k, T mean) { return log_poisson(k, mean, mean - k); }

  // log(Gamma(a + b) / Gamma(a)), for b up to about LARGE. Its error shrinks with b.
  // If b is negative, a + b must be at least LARGE.
  static INLINE T log_rising(T a, T b) {
    T growth = 0;  // The product of (a + b) / a over the steps, less 1.
    for (; a < LARGE; ++a) growth += b / a * (1 + growth);
    const T near = 1 / a, far = 1 / (a + b);
    const Series at = series(near * near, far * far);
    const T errors = -b * near * far * (at.value + far * (near + far) * at.slope);
    return (a - T(0.5)) * log1p(b / a) + b * (log(a + b) - 1) + errors - log1p(growth);
  }

  // log |Beta(a, b)|.
  static INLINE T log_beta(T a, T b) {
    const T less = minimum(a, b), more = maximum(a, b);
    if (less > 0 ? more < 1 : a + b < LARGE) return lgamma(a) + lgamma(b) - lgamma(a + b);
    if (less < LARGE) return lgamma(less) - log_rising(more, less);
    const T powers = less * log1p(more / less) + (more - T(0.5)) * log1p(less / more);
    return error(a) + error(b) - error(a + b) + LOG_ROOT_TWO_PI - log(less) / 2 - powers;
  }

 private:
  // Stirling's series in 1 / n^2, and its divided difference between two points.
  struct Series {
    T value, slope;
  };

  static INLINE Series series(T at, T other) {
    constexpr T TERMS[] = {-3617. / 122400, 1. / 156,  -691. / 360360, 1. / 1188,
                           -1. / 1680,      1. / 1260, -1. / 360,      1. / 12};
    Series sum = {0, 0};
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = {sum.value * at + TERMS[i], sum.slope * other + sum.value};
    return sum;
  }
};
