// The first two derivatives of digamma.
#pragma once

#include "math.cuh"

template <typename T>
struct Polygamma : Math<> {
  static INLINE T trigamma(T x) {
    if (!(x < 0)) return of_positive(x);
    const T pole = T(PI) / sin(T(PI) * (x - rint(x)));
    return pole * pole - of_positive(1 - x);
  }

  static INLINE T tetragamma(T x) {
    if (!(x < 0)) return slope_of_positive(x);
    // Its cosine is the sine of the distance to a half, which is exact.
    const T past_pole = x - rint(x), pole = T(PI) / sin(T(PI) * past_pole);
    const T cosine = sin(T(PI) * (T(0.5) - fabs(past_pole)));
    return slope_of_positive(1 - x) - 2 * cosine * pole * pole * pole;
  }

 private:
  // Steps of the recurrence lead to where the series in Bernoulli's numbers has converged.
  static INLINE T of_positive(T x) {
    constexpr int STEPS = sizeof(T) == 4 ? 4 : 12;
    constexpr T BERNOULLI[] = {7. / 6, -691. / 2730, 5. / 66, -1. / 30, 1. / 42, -1. / 30, 1. / 6};
    const T inverse = 1 / (x + STEPS);
    T sum = 0;
#pragma unroll
    for (int i = 0; i < 7; ++i) sum = sum * inverse * inverse + BERNOULLI[i];
    sum = inverse * (1 + inverse * (T(0.5) + inverse * sum));
#pragma unroll
    for (int step = STEPS - 1; step >= 0; --step) {
      const T term = 1 / (x + step);
      sum += term * term;
    }
    return sum;
  }

  static INLINE T slope_of_positive(T x) {
    constexpr int STEPS = sizeof(T) == 4 ? 4 : 14;
    constexpr T TERMS[] = {35. / 2, -691. / 210, 5. / 6, -3. / 10, 1. / 6, -1. / 6, 1. / 2};
    const T inverse = 1 / (x + STEPS);
    T sum = 0;
#pragma unroll
    for (int i = 0; i < 7; ++i) sum = sum * inverse * inverse + TERMS[i];
    sum = inverse * (inverse * (1 + inverse * (1 + inverse * sum)));
#pragma unroll
    for (int step = STEPS - 1; step >= 0; --step) {
      const T term = 1 / (x + step);
      sum += 2 * term * term * term;
    }
    return -sum;
  }
};
