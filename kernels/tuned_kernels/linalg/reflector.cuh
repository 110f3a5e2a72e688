// Householder's reflector, 1 - tau v v^H with v(0) = 1, which takes a column to (beta, 0, ..., 0).
// The signs are LAPACK's, and so PyTorch's.
#pragma once

#include "scalars.cuh"

template <typename T>
struct Reflector {
  T beta, tau = {};

  // `tail` is the sum of squares of the elements after `head`, each times `scale`.
  INLINE Reflector(T head, Real<T> tail, Real<T> scale) : beta(head), scale(scale) {
    if (tail == 0 && imaginary_part(head) == 0) return;
    head = head * scale;
    const Real<T> length = -M::copysign(M::sqrt(squared(head) + tail), real_part(head));
    beta = convert<T>(length / scale);
    tau = over(convert<T>(length) - head, length);
    reciprocal = M::divide(convert<T>(1), head - convert<T>(length));
  }

  // The element of v for one of the column's tail.
  INLINE T direction(T element) const { return element * scale * reciprocal; }

  // The product of v's tail and a column, given that of the scaled tail and the column.
  INLINE T overlap(T product) const { return M::conjugate(reciprocal) * product; }

 private:
  Real<T> scale;
  T reciprocal = {};
};
