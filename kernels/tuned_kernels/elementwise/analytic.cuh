// The complex square root, exponential, logarithm and power. Each has its cut on the negative real
// axis, where the sign of a zero picks the side. Infinities and NaNs are treated as in C.
#pragma once

#include "math.cuh"

struct Analytic {
  using Real = Math<>;

  template <typename T>
  static INLINE Complex<T> sqrt(Complex<T> z) {
    if (Real::is_infinite(z.im)) return {Real::fabs(z.im), z.im};
    if (z == Complex<T>{}) return {0, z.im};
    // An even power of two keeps the sum below from overflowing, and from being subnormal.
    const T size = larger_part(z), root = size > 0x1p100f ? 0.5 : size < 0x1p-100f ? 0x1p30 : 1;
    const T x = Real::fabs(z.re) * root * root, y = Real::fabs(z.im) * root * root;
    const T more = Real::sqrt((x + Real::hypot(x, y)) / 2) / root;
    const T less = Real::fabs(z.im) / (2 * more);
    return {z.re < 0 ? less : more, Real::copysign(z.re < 0 ? more : less, z.im)};
  }

  template <typename T>
  static INLINE Complex<T> exp(Complex<T> z) {
    if (z.im == 0) return {Real::exp(z.re), z.im};
    if (Real::is_infinite(z.re) && z.im - z.im != 0) {
      return z.re < 0 ? Complex<T>{} : Complex<T>{z.re, z.im - z.im};
    }
    const T cosine = Real::cos(z.im), sine = Real::sin(z.im);
    constexpr T MOST = sizeof(T) == 4 ? 88 : 709;
    const T size = Real::exp(Real::minimum(z.re, MOST));
    if (!(z.re > MOST)) return {cosine * size, sine * size};
    // The modulus may overflow where a part does not.
    const T rest = z.re - MOST, next = Real::minimum(rest, MOST);
    const T second = Real::exp(next), third = Real::exp(rest - next);
    return {cosine * size * second * third, sine * size * second * third};
  }

  template <typename T>
  static INLINE Complex<T> log(Complex<T> z) {
    const T angle = Real::atan2(z.im, z.re), x = larger_part(z);
    if (x > T(0.5) && x < 2) {  // The modulus would be rounded, and may be near 1.
      const T y = Real::minimum(Real::fabs(z.re), Real::fabs(z.im));
      return {Real::log1p(::fma(y, y, ::fma(x, x, T(-1)))) / 2, angle};
    }
    const T scale = x > 0x1p100f ? 0x1p-60 : x < 0x1p-100f ? 0x1p60 : 1;
    const T shift = scale == 1 ? 0 : Real::copysign(T(60 * LOG_TWO), 1 - scale);
    return {Real::log(Real::hypot(z.re * scale, z.im * scale)) + shift, angle};
  }

  // In double precision, as the exponential magnifies the error of its argument.
  template <typename T>
  static OUTLINE Complex<T> pow(Complex<T> base, Complex<T> exponent) {
    using Wide = Complex<double>;
    if (exponent == Complex<T>{}) return {1, 0};
    if (exponent == Complex<T>{0.5, 0}) return sqrt(base);
    if (base == Complex<T>{} && exponent.re > 0) return {};
    const Wide z = convert<Wide>(base);
    const double size = larger_part(z), count = Real::fabs(exponent.re);
    const bool is_whole = exponent.im == 0 && count == Real::rint(count) && count <= 8;
    if (!(is_whole && size > 0x1p-60 && size < 0x1p60)) {
      return convert<Complex<T>>(exp(convert<Wide>(exponent) * log(z)));
    }
    // Products are exact where they can be, so that i^2 is -1.
    Wide power = z;
    for (int n = count; n > 1; --n) power = power * z;
    return convert<Complex<T>>(exponent.re < 0 ? Real::divide(Wide{1, 0}, power) : power);
  }

  // The derivatives of the power.
  template <typename T>
  static INLINE Complex<T> by_base(Complex<T> base, Complex<T> exponent) {
    using Wide = Complex<double>;
    if (exponent == Complex<T>{}) return {};
    const Wide wide = convert<Wide>(exponent);
    return convert<Complex<T>>(wide * pow(convert<Wide>(base), wide - Wide{1, 0}));
  }

  template <typename T>
  static INLINE Complex<T> by_exponent(Complex<T> base, Complex<T> exponent) {
    if (base == Complex<T>{} && exponent.im == 0 && exponent.re >= 0) return {};
    return pow(base, exponent) * log(base);
  }

 private:
  static constexpr double LOG_TWO = 0.69314718055994530942;

  template <typename T>
  static INLINE T larger_part(Complex<T> z) {
    return Real::maximum(Real::fabs(z.re), Real::fabs(z.im));
  }
};
