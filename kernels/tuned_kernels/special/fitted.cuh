// erfinv, digamma and the Bessel functions. Each takes out a function's poles, zeros and growth in
// closed form, and leaves a smooth factor to a series of `fits.cuh`.
#pragma once

#include "fits.cuh"

template <typename T>
struct Fitted : Math<> {
  using Fit = Fits<T>;

  static INLINE T erfinv(T x) {
    const T w = -log((1 - x) * (1 + x));
    if (w <= T(6.25)) return x * Fit::erfinv_centre(w * T(0.32) - 1);
    return x * (is_infinite(w) ? w : Fit::erfinv_tail(sqrt(w) / 2 - T(2.25)));
  }

  static INLINE T digamma(T x) {
    const T positive = positive_digamma(x < 0 ? 1 - x : x);
    if (!(x < 0)) return positive;
    const T past_pole = x - rint(x);
    return past_pole == 0 ? not_a_number() : positive - T(PI) / tan(T(PI) * past_pole);
  }

  template <int ORDER>
  static INLINE T bessel_j(T x) {
    if (fabs(x) <= 4) return near_j<ORDER>(x);
    const T value = hankel<ORDER>(fabs(x)).re;
    return ORDER && x < 0 ? -value : value;
  }

  template <int ORDER>
  static INLINE T bessel_y(T x) {
    if (x > 4) return hankel<ORDER>(x).im;
    const T t = x * x / 8 - 1, singular = T(2 / PI) * log(x) * near_j<ORDER>(x);
    if constexpr (ORDER == 0) return singular + Fit::y0_near(t);
    return x == 0 ? log(x) : singular + x * Fit::y1_near(t) - T(2 / PI) / x;
  }

  template <int ORDER>
  static INLINE T bessel_i(T x) {
    const T size = fabs(x);
    if (size <= 8) return near_i<ORDER, sizeof(T) == 4 ? 14 : 22>(x);
    const T t = 16 / size - 1, scaled = ORDER ? copysign(Fit::i1_far(t), x) : Fit::i0_far(t);
    // The exponential alone would overflow before the result does.
    const T root = exp(size / 2);
    return root * (scaled / sqrt(size)) * root;
  }

  template <int ORDER>
  static INLINE T bessel_k(T x) {
    if (x > 1) {
      const T t = 2 / x - 1;
      return exp(-x) * ((ORDER ? Fit::k1_far(t) : Fit::k0_far(t)) / sqrt(x));
    }
    const T t = 2 * x * x - 1, singular = log(x) * near_i<ORDER, sizeof(T) == 4 ? 5 : 9>(x);
    if constexpr (ORDER == 0) return Fit::k0_near(t) - singular;
    return x == 0 ? -log(x) : Fit::k1_near(t) / x + singular;
  }

 private:
  static INLINE T not_a_number() { return bit_cast<float>(0x7fc00000u); }

  static INLINE T positive_digamma(T x) {
    if (x > 2) {
      const T inverse = 1 / x;
      return log(x) - inverse * (T(0.5) + inverse * Fit::digamma_far(8 * inverse * inverse - 1));
    }
    // The root is in two parts, so that results beside it keep their digits.
    constexpr double WIDE_ROOT = 1.4616321449683622;
    constexpr T ROOT = WIDE_ROOT, ROOT_REST = (WIDE_ROOT - ROOT) + 9.549995429965697e-17;
    const T shifted = x < 1 ? x + 1 : x;
    const T value = (shifted - ROOT - ROOT_REST) * Fit::digamma_near(2 * shifted - 3);
    return x < 1 ? value - 1 / x : value;
  }

  template <int ORDER>
  static INLINE T near_j(T x) {
    const T t = x * x / 8 - 1;
    return ORDER ? x * Fit::j1_near(t) : 1 - x * x * Fit::j0_near(t);
  }

  // J + iY. The phase is x less a multiple of pi / 4, and is never formed: it would be rounded.
  template <int ORDER>
  static INLINE Complex<T> hankel(T x) {
    const T inverse = 1 / x, t = 32 * inverse * inverse - 1,
            scale = T(0.56418958354775629) / sqrt(x);
    const Complex<T> slow = {ORDER ? Fit::p1(t) : Fit::p0(t),
                             inverse * (ORDER ? Fit::q1(t) : Fit::q0(t))};
    const T sine = sin(x), cosine = cos(x);
    const T sum = scale * (sine + cosine), difference = scale * (sine - cosine);
    return slow * (ORDER ? Complex<T>{difference, -sum} : Complex<T>{sum, difference});
  }

  // The power series, whose terms are all of one sign.
  template <int ORDER, int TERMS>
  static INLINE T near_i(T x) {
    const T square = x * x;
    T sum = 1;
#pragma unroll
    for (int k = TERMS; k > 0; --k) sum = 1 + square * T(0.25 / (k * (k + ORDER))) * sum;
    return ORDER ? x / 2 * sum : sum;
  }
};
