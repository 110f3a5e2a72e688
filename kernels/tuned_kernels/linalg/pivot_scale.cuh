// A subnormal pivot may have no reciprocal, so a solve first scales that pivot's equation up.
#pragma once

#include "scalars.cuh"

template <typename T>
INLINE bool is_below_normal(T pivot) {
  return extent(pivot) < two_to<Real<T> >(1 - Format<Real<T> >::BIAS);
}

// A power of two that makes any pivot but 0 normal, and is 1 for one that already is.
template <typename T>
INLINE Real<T> pivot_scale(T pivot) {
  return is_below_normal(pivot) ? 1 / Format<Real<T> >::EPSILON : 1;
}
