// Arithmetic of several steps that overflows or underflows only if its result does. Each function
// takes the plain steps, and only if those left the range takes them again on `Scaled` numbers.
#pragma once

#include "math.cuh"

// fraction * 2^exponent: the precision of T, and a range without end.
template <typename T>
struct Scaled {
  T fraction;
  int exponent;

  static INLINE Scaled of(T value, int exponent = 0) {
    int own = 0;
#ifdef __CUDA_ARCH__
    value = ::frexp(value, &own);
#else
    value = __builtin_frexp(value, &own);
#endif
    return {value, value - value == 0 ? exponent + own : 0};
  }

  // As a multiple of 2^unit.
  INLINE T value(int unit = 0) const {
#ifdef __CUDA_ARCH__
    return ::ldexp(fraction, exponent - unit);
#else
    return __builtin_ldexp(fraction, exponent - unit);
#endif
  }

  INLINE Scaled operator-() const { return {-fraction, exponent}; }
  INLINE Scaled operator-(Scaled b) const { return *this + -b; }
  INLINE Scaled operator*(Scaled b) const {
    return of(fraction * b.fraction, exponent + b.exponent);
  }
  INLINE Scaled operator/(Scaled b) const {
    return of(fraction / b.fraction, exponent - b.exponent);
  }

  INLINE Scaled operator+(Scaled b) const {
    const bool leads = b.fraction == 0 || (fraction != 0 && exponent > b.exponent);
    const int unit = leads ? exponent : b.exponent;
    return of(value(unit) + b.value(unit), unit);
  }
};

struct Ranged {
  using Plain = Math<>;

  template <typename T>
  static INLINE T mul(T a, T b) {
    if constexpr (is_complex<T>) {
      return unless_overflowed([](auto a, auto b) { return a * b; }, a, b);
    } else {
      return a * b;
    }
  }

  template <typename T>
  static INLINE T mul_add(T a, T b, T c) {
    if constexpr (is_complex<T>) {
      return unless_overflowed([](auto a, auto b, auto c) { return a * b + c; }, a, b, c);
    } else if constexpr (is_float<T>) {
      return ::fma(a, b, c);
    } else {
      return T(a * b) + c;
    }
  }

  template <typename T>
  static INLINE T add_mul(T a, T b, T c) {
    if constexpr (is_complex<T> || is_float<T>) {
      return unless_overflowed([](auto a, auto b, auto c) { return (a + b) * c; }, a, b, c);
    } else {
      return T(a + b) * c;
    }
  }

  // A subnormal complex operand would lose bits on the way to an ordinary quotient.
  template <typename T>
  static INLINE T div(T a, T b) {
    if constexpr (is_complex<T>) {
      const bool is_safe = (is_moderate(a) || a == T{}) && is_moderate(b);
      if (!is_safe && b != T{} && is_finite(a) && is_finite(b)) {
        return rescaled([](auto a, auto b) { return div(a, b); }, a, b);
      }
    }
    return Plain::divide(a, b);
  }

  // x rounded to a multiple of 1 / (scale * rest). A large x is one already.
  template <typename T>
  static INLINE T to_fractions(T x, T scale, T rest) {
    const T count = Plain::rint(x * scale * rest);
    if (!(size(count) < (sizeof(T) == 4 ? 0x1p24f : 0x1p53f))) return x;
    return (rest == 1 ? count : count / rest) / scale;
  }

  // x rounded to a multiple of scale * rest.
  template <typename T>
  static INLINE T to_multiples(T x, T scale, T rest) {
    return Plain::rint(rest == 1 ? x / scale : x / scale / rest) * scale * rest;
  }

  // A positive number near the magnitude of a complex x that is not moderate, and otherwise 1.
  template <typename T>
  static INLINE T unit(T x) {
    if constexpr (is_complex<T>) {
      if (!is_moderate(x) && x != T{} && is_finite(x)) return {size(x), 0};
    }
    return T{1};
  }

  // x / unit(x).
  template <typename T>
  static INLINE T moderated(T x) {
    if constexpr (is_complex<T>) {
      if (const auto by = unit(x).re; by != 1) return {x.re / by, x.im / by};
    }
    return x;
  }

  // `grad` times a derivative, which is `function` of the operands and may itself be out of range.
  template <typename T, typename Function, typename... Others>
  static INLINE T chain(T grad, Function function, T first, Others... others) {
    const T slope = function(first, others...);
    if (is_normal(slope) || first == T{} || !(is_finite(first) && ... && is_finite(others))) {
      return mul(grad, slope);
    }
    const auto product = [=](auto grad, auto... operands) { return grad * function(operands...); };
    return rescaled(product, grad, first, others...);
  }

  // The derivatives for `chain`. Each serves plain and `Scaled` numbers.
  struct Exp {
    template <typename N>
    INLINE N operator()(N x) const {
      return power(x, [](auto x) { return Plain::exp(x); });
    }
  };

  struct Exp2 {
    template <typename N>
    INLINE N operator()(N x) const {
      return power(x, [](auto x) { return Plain::exp2(x); }) * like(x, 0.69314718055994530942);
    }
  };

  // The derivative of sinh, or of cosh if ODD.
  template <bool ODD>
  struct Hyperbolic {
    template <typename T>
    INLINE T operator()(T x) const {
      return ODD ? Plain::sinh(x) : Plain::cosh(x);
    }

    // It is out of range only far from 0, or if it is x itself.
    template <typename T>
    INLINE Scaled<T> operator()(Scaled<T> x) const {
      if (x.exponent < 0) return x;
      const bool is_negative = x.fraction < 0;
      return Exp{}(is_negative ? -x : x) * like(x, ODD && is_negative ? -0.5 : 0.5);
    }
  };

  // Of a / b, by b.
  struct Divisor {
    template <typename N>
    INLINE N operator()(N a, N b) const {
      return -div(div(a, b), b);
    }
  };

  // x / (x^2 + y^2).
  struct Angle {
    template <typename T>
    INLINE T operator()(T x, T y) const {
      return x / Plain::hypot(x, y) / Plain::hypot(x, y);
    }

    template <typename T>
    INLINE Scaled<T> operator()(Scaled<T> x, Scaled<T> y) const {
      return x / (x * x + y * y);
    }
  };

  struct Atan {
    template <typename N>
    INLINE N operator()(N x) const {
      return like(x, 1) / (like(x, 1) + x * x);
    }
  };

  // Of x^y, by x.
  struct Base {
    template <typename N>
    INLINE N operator()(N x, N y) const {
      return y * pow(x, y - like(y, 1));
    }
  };

  // Of x^y, by y.
  struct Exponent {
    template <typename N>
    INLINE N operator()(N x, N y) const {
      return pow(x, y) * like(x, Plain::log(narrowed(x)));
    }
  };

 private:
  template <typename T>
  static INLINE Scaled<T> widened(T x) {
    return Scaled<T>::of(x);
  }

  template <typename T>
  static INLINE Complex<Scaled<T>> widened(Complex<T> x) {
    return {widened(x.re), widened(x.im)};
  }

  template <typename T>
  static INLINE T narrowed(T x) {
    return x;
  }

  template <typename T>
  static INLINE T narrowed(Scaled<T> x) {
    return x.value();
  }

  template <typename T>
  static INLINE Complex<T> narrowed(Complex<Scaled<T>> x) {
    return {x.re.value(), x.im.value()};
  }

  // `value`, in the type of `x`.
  template <typename N, typename Value>
  static INLINE N like(N x, Value value) {
    if constexpr (is_float<N>) {
      return value;
    } else {
      return N::of(value);
    }
  }

  template <typename Function, typename T, typename... Others>
  static OUTLINE T rescaled(Function function, T first, Others... others) {
    return narrowed(function(widened(first), widened(others)...));
  }

  template <typename Function, typename... T>
  static INLINE auto unless_overflowed(Function function, T... operands) {
    const auto plain = function(operands...);
    if (is_finite(plain) || !(is_finite(operands) && ...)) return plain;
    return rescaled(function, operands...);
  }

  template <typename T>
  static INLINE Scaled<T> div(Scaled<T> a, Scaled<T> b) {
    return a / b;
  }

  template <typename T>
  static INLINE Complex<Scaled<T>> div(Complex<Scaled<T>> a, Complex<Scaled<T>> b) {
    const auto product = a * Complex<Scaled<T>>{b.re, -b.im};
    const auto norm = b.re * b.re + b.im * b.im;
    return {product.re / norm, product.im / norm};
  }

  // `function` is an exponential. Where its fourth root is out of range, so is any product of it.
  template <typename N, typename Function>
  static INLINE N power(N x, Function function) {
    if constexpr (is_float<N>) {
      return function(x);
    } else {
      const auto root = N::of(Plain::minimum(function(x.value() / 4), largest(x.fraction)));
      return root * root * (root * root);
    }
  }

  template <typename N>
  static INLINE N pow(N x, N y) {
    if constexpr (is_float<N>) {
      return Plain::pow(x, y);
    } else {
      const auto base = x.value(),
                 sign = Plain::pow(Plain::copysign(like(base, 1), base), y.value());
      return N::of(sign) * power(y, [=](auto y) { return Plain::pow(Plain::fabs(base), y); });
    }
  }

  static INLINE float largest(float) { return 0x1.fffffep127f; }
  static INLINE double largest(double) { return 0x1.fffffffffffffp1023; }

  // The magnitude, or that of the larger part.
  template <typename T>
  static INLINE auto size(T x) {
    if constexpr (is_complex<T>) {
      return Plain::maximum(size(x.re), size(x.im));
    } else {
      return Plain::fabs(x);
    }
  }

  template <typename T>
  static INLINE bool is_finite(T x) {
    return size(x) <= largest(size(x));
  }

  template <typename T>
  static INLINE bool is_normal(T x) {
    return is_finite(x) && size(x) >= 4 / largest(size(x));
  }

  // So far within the range that a sum cannot leave it, nor a small part matter if it underflows.
  template <typename T>
  static INLINE bool is_moderate(T x) {
    return size(x) <= largest(size(x)) / 4 && size(x) >= 0x1p60f / largest(size(x));
  }
};
