// Scalar functions with PyTorch's meaning, for every type that kernels compute in.
#pragma once

#include "numbers.cuh"

// CUDA's math library on a GPU, and the C library's under the emulator.
#ifdef __CUDA_ARCH__
#define LIBRARY(NAME) ::NAME
#else
#define LIBRARY(NAME) __builtin_##NAME
#endif

#define UNARY_FUNCTION(NAME)                                        \
  static INLINE float NAME(float x) { return LIBRARY(NAME##f)(x); } \
  static INLINE double NAME(double x) { return LIBRARY(NAME)(x); }

#define BINARY_FUNCTION(NAME)                                                   \
  static INLINE float NAME(float a, float b) { return LIBRARY(NAME##f)(a, b); } \
  static INLINE double NAME(double a, double b) { return LIBRARY(NAME)(a, b); }

// An integer is its own rounding.
#define ROUNDING_FUNCTION(NAME) \
  UNARY_FUNCTION(NAME)          \
  template <typename T>         \
  static INLINE T NAME(T x) {   \
    return x;                   \
  }

// ROUGH is for floats that will be rounded to 16 bits. It trades the last few bits of a float,
// under 2^-16 of its value, for the GPU's one-instruction exp2 and reciprocal.
template <bool ROUGH = false>
struct Math {
  static constexpr double PI = 3.14159265358979323846;

  UNARY_FUNCTION(sqrt)
  UNARY_FUNCTION(cbrt)
  UNARY_FUNCTION(exp2)
  UNARY_FUNCTION(expm1)
  UNARY_FUNCTION(log)
  UNARY_FUNCTION(log2)
  UNARY_FUNCTION(log10)
  UNARY_FUNCTION(log1p)
  UNARY_FUNCTION(sin)
  UNARY_FUNCTION(cos)
  UNARY_FUNCTION(tan)
  UNARY_FUNCTION(asin)
  UNARY_FUNCTION(acos)
  UNARY_FUNCTION(atan)
  UNARY_FUNCTION(sinh)
  UNARY_FUNCTION(cosh)
  UNARY_FUNCTION(tanh)
  UNARY_FUNCTION(asinh)
  UNARY_FUNCTION(acosh)
  UNARY_FUNCTION(atanh)
  UNARY_FUNCTION(erf)
  UNARY_FUNCTION(erfc)
  UNARY_FUNCTION(lgamma)
  UNARY_FUNCTION(tgamma)
  UNARY_FUNCTION(fabs)
  BINARY_FUNCTION(atan2)
  BINARY_FUNCTION(copysign)
  BINARY_FUNCTION(fmod)
  BINARY_FUNCTION(hypot)
  BINARY_FUNCTION(pow)
  ROUNDING_FUNCTION(floor)
  ROUNDING_FUNCTION(ceil)
  ROUNDING_FUNCTION(rint)
  ROUNDING_FUNCTION(trunc)

  static INLINE double exp(double x) { return LIBRARY(exp)(x); }

  static INLINE float exp(float x) {
    if constexpr (ROUGH) return exp2(x * LOG2_E);
    return LIBRARY(expf)(x);
  }

  template <typename T>
  static INLINE T rsqrt(T x) {
#ifdef __CUDA_ARCH__
    if constexpr (same_type<T, float>) return ::rsqrtf(x);
    return ::rsqrt(double(x));
#else
    return 1 / sqrt(x);
#endif
  }

  template <typename T>
  static INLINE auto abs(T x) {
    if constexpr (is_complex<T>) {
      return hypot(x.re, x.im);
    } else if constexpr (is_float<T>) {
      return fabs(x);
    } else {
      return x < 0 ? T(-x) : x;
    }
  }

  template <typename T>
  static INLINE auto angle(T x) {
    if constexpr (is_complex<T>) {
      return atan2(x.im, x.re);
    } else {
      return x != x ? x : T(x < 0 ? PI : 0);
    }
  }

  template <typename T>
  static INLINE T conjugate(T x) {
    if constexpr (is_complex<T>) x.im = negate(x.im);
    return x;
  }

  template <typename T>
  static INLINE bool is_infinite(T x) {
    if constexpr (is_complex<T>) {
      return is_infinite(x.re) || is_infinite(x.im);
    } else {
      return is_float<T> && abs(x) == convert<T>(bit_cast<float>(0x7f800000u));
    }
  }

  // NaN wins, on either side.
  template <typename T>
  static INLINE T maximum(T a, T b) {
    return a != a || a >= b ? a : b;
  }

  template <typename T>
  static INLINE T minimum(T a, T b) {
    return a != a || a <= b ? a : b;
  }

  // Complex numbers are scaled by the divisor's larger part, so that its norm cannot overflow.
  template <typename T>
  static INLINE T divide(T a, T b) {
    if constexpr (is_complex<T>) {
      if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
      if (fabs(b.re) < fabs(b.im)) {
        a = {a.im, -a.re};
        b = {b.im, -b.re};
      }
      const auto ratio = b.im / b.re, scale = b.re + b.im * ratio;
      return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
    } else {
      return a / b;
    }
  }

  // Integer division by zero gives zero, and the lowest integer over -1 wraps round to itself.
  template <typename T>
  static INLINE T trunc_divide(T a, T b) {
    if constexpr (is_float<T>) {
      return trunc(a / b);
    } else {
      return is_awkward_divisor(b) ? T(u64(a) * u64(b)) : T(a / b);
    }
  }

  // Python's `a // b`. It goes by the exact remainder, as `a / b` may round up to an integer.
  template <typename T>
  static INLINE T floor_divide(T a, T b) {
    const T left = trunc_remainder(a, b), borrow = have_opposite_signs(left, b);
    if constexpr (is_float<T>) {
      if (b == 0) return a / b;
      const T quotient = (a - left) / b - borrow, whole = floor(quotient);
      return quotient == 0 ? copysign(T(0), a / b) : whole + T(quotient - whole > T(0.5));
    } else {
      return trunc_divide(a, b) - borrow;
    }
  }

  // Python's `a % b`, which has the sign of `b`.
  template <typename T>
  static INLINE T remainder(T a, T b) {
    const T left = trunc_remainder(a, b);
    return have_opposite_signs(left, b) ? T(left + b) : left;
  }

  // Integer powers wrap round, and negative ones are rounded towards zero.
  template <typename T>
  static INLINE T pow(T base, T exponent) {
    if (exponent < 0) return abs(base) != 1 ? 0 : exponent & 1 ? base : 1;
    T power = 1;
    for (; exponent; exponent >>= 1, base = u64(base) * u64(base)) {
      if (exponent & 1) power = u64(power) * u64(base);
    }
    return power;
  }

  // The exponential never overflows, so the lower tail keeps its relative accuracy.
  template <typename T>
  static INLINE T sigmoid(T x) {
    const T tail = exp(-fabs(x)), numerator = x < 0 ? tail : 1;
    if constexpr (ROUGH) return numerator * rough_reciprocal(1 + tail);
    return numerator / (1 + tail);
  }

  template <typename T>
  static INLINE T silu(T x) {
    return x * sigmoid(x);
  }

  // P(Z < x). The usual 1 + erf(x / sqrt(2)) cancels for negative x, and this does not.
  template <typename T>
  static INLINE T normal_below(T x) {
    if constexpr (ROUGH) {
      const float tail = rough_normal_tail(fabs(x));
      return x < 0 ? tail : 1 - tail;
    }
    return T(0.5) * erfc(x * T(-0.70710678118654752440));
  }

  template <typename T>
  static INLINE T gelu(T x) {
    return x * normal_below(x);
  }

  // (1 + tanh(y)) / 2 is sigmoid(2 y). The first is 2 sqrt(2 / pi).
  static constexpr double GELU_LINEAR = 1.59576912160573071176, GELU_CUBIC = GELU_LINEAR * 0.044715;

  template <typename T>
  static INLINE T tanh_gelu(T x) {
    return x * sigmoid(x * (T(GELU_LINEAR) + T(GELU_CUBIC) * x * x));
  }

 private:
  static constexpr float LOG2_E = 1.44269504f;

  template <typename T>
  static INLINE bool is_awkward_divisor(T b) {
    return b == 0 || (b < 0 && b == T(-1));
  }

  template <typename T>
  static INLINE bool have_opposite_signs(T left, T b) {
    return left != 0 && (left < 0) != (b < 0);
  }

  template <typename T>
  static INLINE T trunc_remainder(T a, T b) {
    if constexpr (is_float<T>) {
      return fmod(a, b);
    } else {
      return is_awkward_divisor(b) ? 0 : a % b;
    }
  }

  // For x >= 1.
  static INLINE float rough_reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
  }

  // P(Z > t) = exp(-t^2 / 2) q(u). The polynomial q is a minimax fit with a relative error of 6e-6
  // for t up to 14.5, beyond which the result underflows.
  static INLINE float rough_normal_tail(float t) {
    const float u = rough_reciprocal(1 + 0.3125f * t);
    const float high = 0.0256985284f + u * (0.169269336f + u * -0.0720087695f);
    const float q = u * (0.12479687f + u * (0.122263154f + u * (0.129977956f + u * high)));
    return q * exp2(t * t * (-0.5f * LOG2_E));
  }
};

#undef LIBRARY
#undef UNARY_FUNCTION
#undef BINARY_FUNCTION
#undef ROUNDING_FUNCTION
