// What the eliminations share: the choice of a pivot, and the product of the pivots.
#pragma once

#include "matrix.cuh"

// As in LAPACK, the pivot is the first element with the largest |re| + |im|.
template <typename T>
INLINE auto pivot_size(T value) {
  return bits_of(M::fabs(real_part(value)) + M::fabs(imaginary_part(value)));
}

template <typename T>
struct Candidate {
  decltype(bits_of(Real<T>{})) size, row;

  static INLINE Candidate none() { return {-1, 0}; }
  static INLINE Candidate at(int row, T value) { return {pivot_size(value), row}; }
  static INLINE Candidate combine(Candidate a, Candidate b) {
    return a.size > b.size || (a.size == b.size && a.row < b.row) ? a : b;
  }
};

// The exponent is kept apart, so a product overflows only if its final value does.
template <typename T>
class Determinant {
 public:
  INLINE void include(T pivot, bool was_swapped) {
    mantissa = normalised(mantissa * normalised(was_swapped ? -pivot : pivot));
  }

  // Writes the determinant to `first`, or else its sign there and its logarithm to `logarithm`.
  INLINE void write(const Matrix<T>& first, const Matrix<Real<T>>& logarithm) {
    const R size = M::abs(mantissa);
    if (logarithm.data) {
      const T infinite_sign = convert<T>(M::copysign(R(1), real_part(mantissa)));
      const bool is_infinite = !is_complex<T> && M::is_infinite(size);
      first.set(0, 0, size == 0 ? T{} : is_infinite ? infinite_sign : over(mantissa, size));
      // A size near 1 on either side keeps the digits of a logarithm near 0.
      const bool halves = size > R(1.5);
      const double whole = (exponent + halves) * 0.693147180559945309417;
      logarithm.set(0, 0, R(M::log(halves ? size / 2 : size) + whole));
      return;
    }
    for (int step = 0; step < 2; ++step) {
      const int part = held_exponent<R>(exponent);
      mantissa = mantissa * two_to<R>(part);
      exponent -= part;
    }
    first.set(0, 0, size == 0 ? T{} : mantissa);
  }

 private:
  using R = Real<T>;
  T mantissa = convert<T>(1);
  i64 exponent = 0;

  INLINE T normalised(T value) {
    const int own = exponent_of(extent(value));
    exponent += own;
    return value * two_to<R>(-own);
  }
};
