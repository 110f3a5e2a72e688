// Double-double arithmetic: a number is the unevaluated sum of two doubles, and has 106 bits.
// `lead`, `scaled`, `narrowed` and `ROUNDING` let one algorithm run in doubles or in these.
#pragma once

#include "math.cuh"

struct Twofold {
  double hi, lo;

  INLINE Twofold(double hi = 0, double lo = 0) : hi(hi), lo(lo) {}

  static INLINE Twofold sum(double a, double b) {
    const double hi = add(a, b), from_b = hi - a;
    return {hi, add(add(a, from_b - hi), add(b, -from_b))};
  }

  static INLINE Twofold product(double a, double b) {
    const double hi = multiply(a, b);
    return {hi, fma(a, b, -hi)};
  }

  INLINE Twofold operator-() const { return {-hi, -lo}; }
  INLINE Twofold operator-(Twofold b) const { return *this + -b; }
  INLINE Twofold operator-(double b) const { return *this + -b; }

  INLINE Twofold operator+(Twofold b) const {
    const Twofold high = sum(hi, b.hi), low = sum(lo, b.lo);
    const Twofold most = ordered_sum(high.hi, high.lo + low.hi);
    return ordered_sum(most.hi, most.lo + low.lo);
  }

  INLINE Twofold operator+(double b) const {
    const Twofold high = sum(hi, b);
    return ordered_sum(high.hi, high.lo + lo);
  }

  INLINE Twofold operator*(Twofold b) const {
    const Twofold high = product(hi, b.hi);
    return ordered_sum(high.hi, high.lo + (hi * b.lo + lo * b.hi));
  }

  INLINE Twofold operator*(double b) const {
    const Twofold high = product(hi, b);
    return ordered_sum(high.hi, high.lo + lo * b);
  }

  INLINE Twofold operator/(Twofold b) const {
    const double first = hi / b.hi;
    return ordered_sum(first, (fma(-first, b.hi, hi) + (lo - first * b.lo)) / b.hi);
  }

  INLINE Twofold root() const {
    const double first = Math<>::sqrt(hi);
    return first ? ordered_sum(first, (fma(-first, first, hi) + lo) / (2 * first)) : first;
  }

  INLINE bool is_whole() const { return hi == Math<>::rint(hi) && lo == Math<>::rint(lo); }

 private:
  // For |a| >= |b|.
  static INLINE Twofold ordered_sum(double a, double b) {
    const double hi = add(a, b);
    return {hi, add(b, a - hi)};
  }

  // A GPU's compiler would fuse these with their neighbours, and lose the rounding that we recover.
#ifdef __CUDA_ARCH__
  static INLINE double add(double a, double b) { return __dadd_rn(a, b); }
  static INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }
#else
  static double add(double a, double b) { return a + b; }
  static double multiply(double a, double b) { return a * b; }
#endif
};

struct Precisions : Math<> {
  // The relative error of one operation.
  template <typename N>
  static constexpr double ROUNDING = same_type<N, double> ? 0x1p-53 : 0x1p-103;

  static INLINE double not_a_number() { return bit_cast<float>(0x7fc00000u); }
  static INLINE double infinity() { return bit_cast<float>(0x7f800000u); }
  static INLINE double lead(double x) { return x; }
  static INLINE double lead(Twofold x) { return x.hi; }

  template <typename N>
  static INLINE double size(N x) {
    return fabs(lead(x));
  }

  // x + offset, which keeps its relative accuracy where the two cancel.
  template <typename N>
  static INLINE N narrowed(Twofold x, double offset = 0) {
    if constexpr (same_type<N, double>) {
      return (x.hi + offset) + x.lo;
    } else {
      return x + offset;
    }
  }

  // x * 2^exponent.
  static INLINE Twofold scaled(Twofold x, int exponent) {
    return {scaled(x.hi, exponent), scaled(x.lo, exponent)};
  }

  static INLINE double scaled(double x, int exponent) {
#ifdef __CUDA_ARCH__
    return ::ldexp(x, exponent);
#else
    return __builtin_ldexp(x, exponent);
#endif
  }

  // That of the power of two just above |x|. It is 0 if x is 0 or not finite.
  static INLINE int exponent_of(double x) {
    int exponent = 0;
#ifdef __CUDA_ARCH__
    ::frexp(x, &exponent);
#else
    __builtin_frexp(x, &exponent);
#endif
    return x - x == 0 ? exponent : 0;
  }

  // Products of a few such numbers stay in range.
  static INLINE bool is_moderate(double x) { return fabs(x) > 0x1p-100 && fabs(x) < 0x1p100; }
};
