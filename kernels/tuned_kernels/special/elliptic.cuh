// The complete elliptic integrals of the parameter m, by the arithmetic-geometric mean.
#pragma once

#include "math.cuh"

template <typename T>
struct Elliptic : Math<> {
  static INLINE T first_kind(T m) {
    if (m == 1 || (is_infinite(m) && m < 0)) return 1 / (1 - m);
    return T(PI / 2) / means(sqrt(1 - m), m).limit;
  }

  // In double precision, as near m = 1 the sum cancels against a first kind that grows.
  static INLINE double second_kind(double m) {
    // For a negative m, Legendre's imaginary modulus gives one between 0 and 1.
    const double stretch = m < 0 ? sqrt(1 - m) : 1, root = m < 0 ? 1 / stretch : sqrt(1 - m);
    if (root < 0x1p-32) return stretch;
    const auto found = Elliptic<double>::means(root, m < 0 ? m / (m - 1) : m);
    return stretch * (PI / 2 / found.limit * (1 - found.squares));
  }

  struct Means {
    T limit, squares;  // The second is the sum of 2^(n - 1) times the square of each half gap.
  };

  // Of 1 and `root`, whose square is 1 - m.
  static INLINE Means means(T root, T m) {
    constexpr T TOLERANCE = sizeof(T) == 4 ? 0x1p-12 : 0x1p-27;
    T a = 1, b = root, weight = 1, squares = m / 2, gap;
    do {
      gap = (a - b) / 2;
      squares += weight * gap * gap;
      weight *= 2;
      const T mean = (a + b) / 2;
      b = sqrt(a * b);
      a = mean;
    } while (fabs(gap) > TOLERANCE * a);
    return {a, squares};
  }
};
