// What a product does with two elements, and how it totals that over k.
//
// A ring is an `Op` on its `State`. `term` makes the state of two `Value`s, in either order, and
// `result` the answer from the state of a whole depth.
#pragma once

#include "../reduce/folds.cuh"

// Sum and Product make a matrix product, and other pairs a semiring's.
template <typename Outer, typename Inner, typename T>
struct Semiring : Outer {
  using Value = T;
  using State = T;

  double unused;

  INLINE T term(T a, T b) const { return Inner::combine(a, b); }
  INLINE T result(T total) const { return total; }
};

// Whether some pair has no zero.
template <typename T>
struct OrAnd : Logical<false> {
  using Value = T;
  using State = u32;

  double unused;

  INLINE u32 term(T a, T b) const { return a != 0 & b != 0; }
  INLINE T result(u32 total) const { return total; }
};

// The distances work on differences, and so stay accurate between near-equal points. `parameter` is
// Minkowski's p, and for the others what their sum is divided by.
enum class Metric { unequal, manhattan, euclidean, squared, minkowski };

template <Metric METRIC, typename T>
struct Distance : Sum {
  using Value = T;
  using State = T;

  double parameter;

  INLINE T term(T a, T b) const {
    if constexpr (METRIC == Metric::unequal) return a != b;
    if constexpr (METRIC == Metric::manhattan) return Math<>::fabs(a - b);
    if constexpr (METRIC == Metric::minkowski)
      return Math<>::pow(Math<>::fabs(a - b), T(parameter));
    return (a - b) * (a - b);
  }

  INLINE T result(T total) const {
    if constexpr (METRIC == Metric::manhattan) return total;
    if constexpr (METRIC == Metric::euclidean) return Math<>::sqrt(total);
    if constexpr (METRIC == Metric::minkowski) return Math<>::pow(total, T(1 / parameter));
    return total / T(parameter);
  }
};

template <typename T>
struct Chebyshev : Largest {
  using Value = T;
  using State = T;

  double unused;

  template <typename>
  static INLINE T identity() {
    return 0;
  }
  INLINE T term(T a, T b) const { return Math<>::fabs(a - b); }
  INLINE T result(T total) const { return total; }
};

// Of the places where either is not zero, the share where only one is.
template <typename T>
struct Jaccard : Sum {
  using Value = T;
  using State = Complex<T>;  // The two counts.

  double unused;

  INLINE State term(T a, T b) const { return {T((a != 0) != (b != 0)), T(a != 0 | b != 0)}; }
  INLINE T result(State counts) const { return counts.im ? counts.re / counts.im : 0; }
};

template <typename Ring>
INLINE typename Ring::State no_terms() {
  return Ring::template identity<typename Ring::State>();
}
