// Givens's rotation, which takes (x, y) to (c x + s y, conj(c) y - conj(s) x).
#pragma once

#include "scalars.cuh"

// from - |x|^2, with no rounding of the square.
template <typename T>
INLINE Real<T> less_square(Real<T> from, T x) {
  if constexpr (is_complex<T>) from = fma(-x.im, x.im, from);
  return fma(-real_part(x), real_part(x), from);
}

template <typename T>
struct Givens {
  T c, s;

  // It takes (x, y) to (r, 0), and x becomes r.
  static INLINE Givens onto_first(T& x, T y) {
    using R = Real<T>;
    if (y == T{}) return {convert<T>(1), T{}};
    const int exponent = exponent_of(larger(extent(x), extent(y)));
    const T first = x * two_to<R>(-exponent), second = y * two_to<R>(-exponent);
    const R total = squared(first) + squared(second), reciprocal = M::rsqrt(total);
    R length = total * reciprocal;
    const Givens found = of_length(first, second, length, reciprocal);
    x = convert<T>(length * two_to<R>(exponent));
    return found;
  }

  // The same, from the length of (x, y), which it refines, and its reciprocal.
  static INLINE Givens of_length(T x, T y, Real<T>& length, Real<T> reciprocal) {
    const T c = M::conjugate(x) * reciprocal, s = M::conjugate(y) * reciprocal;
    // A step of Newton's method leaves |c|^2 + |s|^2 as often above 1 as below. Without it, the
    // lengths of the vectors drift in proportion to the count of rotations.
    const Real<T> correction = less_square(less_square(Real<T>(1), c), s) / 2;
    length = length + length * correction;
    return {c + c * correction, s + s * correction};
  }

  // It takes (x, y) to (0, r), and y becomes r.
  static INLINE Givens onto_second(T x, T& y) { return onto_first(y, x).mirrored(); }

  // The same rotation, of (y, x).
  INLINE Givens mirrored() const { return {M::conjugate(c), -M::conjugate(s)}; }

  // What a rotation of two rows asks of two columns, in a similarity.
  INLINE Givens conjugated() const { return {M::conjugate(c), M::conjugate(s)}; }

  INLINE void apply(T& x, T& y) const {
    const T first = x, second = y;
    x = c * first + s * second;
    y = M::conjugate(c) * second - M::conjugate(s) * first;
  }
};

// `Givens::onto_first`, for code that is not worth inlining.
template <typename T>
OUTLINE Givens<T> givens(T x, T y) {
  return Givens<T>::onto_first(x, y);
}
