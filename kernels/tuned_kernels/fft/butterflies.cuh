// Forward transforms of a few values, in one thread's registers. Every index and root is a constant
// once the loops are unrolled.
#pragma once

#include "roots.cuh"

template <typename Real, int N>
using Values = Array<Complex<Real>, N>;

template <typename Real>
INLINE Complex<Real> times_minus_i(Complex<Real> value) {
  return {value.im, -value.re};
}

// The factor that a transform of `n` values splits off. A prime's is `n`.
INLINE constexpr int first_factor(int n) {
  if (n > 4 && n % 4 == 0) return 4;
  int factor = 2;
  while (n % factor) ++factor;
  return factor;
}

INLINE constexpr bool are_coprime(int a, int b) { return b ? are_coprime(b, a % b) : a == 1; }

// Inputs j and N - j meet conjugate roots, as do outputs k and N - k, which saves three products in
// four.
template <typename Real, int N>
INLINE Values<Real, N> odd_prime_dft(const Values<Real, N>& x) {
  constexpr auto ROOTS = roots_of_unity<Real, N>();
  Values<Real, N> y;
  y[0] = x[0];
#pragma unroll
  for (int k = 1; k <= N / 2; ++k) {
    y[0] = y[0] + (x[k] + x[N - k]);
    Complex<Real> even = x[0], odd;
#pragma unroll
    for (int j = 1; j <= N / 2; ++j) {
      const Complex<Real> w = ROOTS[j * k % N], sum = x[j] + x[N - j], gap = x[j] - x[N - j];
      const Complex<Real> term = {-w.im * gap.im, w.im * gap.re};
      even = {even.re + w.re * sum.re, even.im + w.re * sum.im};
      odd = j == 1 ? term : odd + term;
    }
    y[k] = even + odd;
    y[N - k] = even - odd;
  }
  return y;
}

template <typename Real, int N>
INLINE Values<Real, N> dft(const Values<Real, N>& x) {
  if constexpr (N == 1) {
    return x;
  } else if constexpr (N == 2) {
    return {{x[0] + x[1], x[0] - x[1]}};
  } else if constexpr (N == 4) {
    const auto a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = times_minus_i(x[1] - x[3]);
    return {{a + c, b + d, a - c, b - d}};
  } else if constexpr (first_factor(N) == N) {
    return odd_prime_dft(x);
  } else {
    // Cooley and Tukey's split, or for coprime factors Good's, which needs no roots in between.
    constexpr int A = first_factor(N), B = N / A;
    constexpr bool COPRIME = are_coprime(A, B);
    constexpr auto ROOTS = roots_of_unity<Real, N>();
    Array<Values<Real, B>, A> grid;
#pragma unroll
    for (int b = 0; b < B; ++b) {
      Values<Real, A> column;
#pragma unroll
      for (int a = 0; a < A; ++a) column[a] = x[(a * B + b * (COPRIME ? A : 1)) % N];
      column = dft(column);
#pragma unroll
      for (int a = 0; a < A; ++a) {
        const int power = COPRIME ? 0 : a * b;
        grid[a][b] = power == 0       ? column[a]
                     : 4 * power == N ? times_minus_i(column[a])
                                      : column[a] * ROOTS[power];
      }
    }
#pragma unroll
    for (int a = 0; a < A; ++a) grid[a] = dft(grid[a]);
    Values<Real, N> y;
#pragma unroll
    for (int k = 0; k < N; ++k) y[k] = grid[k % A][COPRIME ? k % B : k / A];
    return y;
  }
}

// x[k] *= root(k * phase), for a phase below 1/N of a turn. A root is worked out for each bit of k,
// and the rest are their products: repeated squaring would double the error each time.
template <typename Real, int N>
INLINE void twiddle(Values<Real, N>& x, Phase phase) {
  Values<Real, N> w;
#pragma unroll
  for (int k = 1; k < N; ++k) {
    const int lowest_bit = k & -k;
    if (k != lowest_bit) {
      w[k] = w[k - lowest_bit] * w[lowest_bit];
    } else {
      w[k] = 8 * k <= N ? near_root<Real>(k * phase) : root<Real>(k * phase);
    }
    x[k] = x[k] * w[k];
  }
}
