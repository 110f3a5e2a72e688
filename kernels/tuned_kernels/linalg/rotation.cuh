// Jacobi's plane rotations, and the order in which they meet each pair of columns.
#pragma once

#include "scalars.cuh"

// An iteration that has not converged after so many sweeps is reported. The usual count is 5 to 12.
constexpr int MOST_SWEEPS = 60;

// The matrix [c, s; -conj(s), c]. It holds 1 - c: a small angle's cosine would round up to 1, and
// thousands of such rotations would make a vector grow.
template <typename T>
struct Rotation {
  T sine = {};
  Real<T> versine = 0;

  // Makes [first, coupling; conj(coupling), second] diagonal, and updates that diagonal.
  static INLINE Rotation clearing(T coupling, Real<T>& first, Real<T>& second) {
    using R = Real<T>;
    const R size = M::abs(coupling), ratio = (second - first) / (2 * size), far = M::fabs(ratio);
    const R root = far * Format<R>::EPSILON > 1 ? far : M::sqrt(1 + far * far);
    const R tangent = M::copysign(1 / (far + root), ratio);
    const R cosine = M::rsqrt(1 + tangent * tangent), sine = tangent * cosine;
    first -= tangent * size;
    second += tangent * size;
    if constexpr (is_complex<T>) {
      return {over(coupling, size) * sine, sine * sine / (1 + cosine)};
    } else {
      return {coupling < 0 ? -sine : sine, sine * sine / (1 + cosine)};
    }
  }

  // What (x, y) times the rotation adds to x, and to y.
  INLINE T first_change(T x, T y) const { return -(x * versine + M::conjugate(sine) * y); }
  INLINE T second_change(T x, T y) const { return sine * x - y * versine; }

  INLINE void turn(T& x, T& y) const {
    const T old = x;
    x = x + first_change(x, y);
    y = y + second_change(old, y);
  }

  INLINE Rotation conjugated() const { return {M::conjugate(sine), versine}; }
};

// The coupling below which an eigenproblem is left alone, once its largest element is near 1.
template <typename R>
INLINE R negligible_coupling(R first, R second) {
  return Format<R>::EPSILON / 4 * larger(R(1), M::sqrt(M::fabs(first * second)));
}

// The product of two columns that is left alone, given their squared lengths. A column far shorter
// than rounding is left whatever its direction.
template <typename R>
INLINE R negligible_product(R first, R second) {
  constexpr R EPSILON = Format<R>::EPSILON, NOTHING = EPSILON * EPSILON * EPSILON * EPSILON;
  const R lengths = M::sqrt(first) * M::sqrt(second);
  return smaller(first, second) > NOTHING ? EPSILON * lengths : 1 + lengths;
}

// Such a product is itself uncertain, by more the longer the columns are.
template <typename R>
INLINE R product_slack(int length) {
  return 2 + M::sqrt(R(length));
}

// A round robin of an even number of players. In each round, place p meets place players - 1 - p.
INLINE int player_at(int place, int round, int players) {
  const int last = players - 1, moved = place + round;
  return place == last ? last : moved < last ? moved : moved - last;
}

INLINE int partner_of(int player, int round, int players) {
  const int last = players - 1;
  if (player == last) return round;
  return player_at(last - (player >= round ? player - round : player - round + last), round,
                   players);
}
