// The derivatives that are too long to write in an op's declaration, or that other kernels share.
#pragma once

#include "math.cuh"

template <bool ROUGH = false>
struct Slopes : Math<ROUGH> {
  using Base = Math<ROUGH>;

  // 1 - sigmoid(x) would cancel for large x.
  template <typename T>
  static INLINE T sigmoid_slope(T x) {
    return Base::sigmoid(x) * Base::sigmoid(-x);
  }

  template <typename T>
  static INLINE T silu_slope(T x) {
    return Base::sigmoid(x) * (1 + x * Base::sigmoid(-x));
  }

  template <typename T>
  static INLINE T gelu_slope(T x) {
    const T density = T(0.39894228040143267794) * Base::exp(T(-0.5) * x * x);
    return Base::normal_below(x) + x * density;
  }

  template <typename T>
  static INLINE T tanh_gelu_slope(T x) {
    constexpr T LINEAR = Base::GELU_LINEAR, CUBIC = Base::GELU_CUBIC;
    const T y = x * (LINEAR + CUBIC * x * x), bend = sigmoid_slope(y);
    return Base::sigmoid(y) + (bend == 0 ? 0 : x * bend * (LINEAR + 3 * CUBIC * x * x));
  }

  // The gradient of `abs`.
  template <typename T>
  static INLINE T direction(T x) {
    if constexpr (is_complex<T>) {
      return x == T{} ? x : T{x.re / Base::abs(x), x.im / Base::abs(x)};
    } else {
      return (0 < x) - (x < 0);
    }
  }

  // The gradient of `angle`.
  template <typename T>
  static INLINE T turning(T x) {
    if constexpr (is_complex<T>) {
      return x == T{} ? x : Base::divide(T{0, 1}, Base::conjugate(x));
    } else {
      return 0;
    }
  }

  // The share of the larger of two operands. A tie is split.
  template <typename T>
  static INLINE T if_larger(T own, T other, T grad) {
    return own == other ? grad / 2 : own < other ? 0 : grad;
  }
};
