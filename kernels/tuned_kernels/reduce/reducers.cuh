// What each reduction keeps of the elements that it has seen.
//
// A reducer is a commutative `Op` on its `State`. `of` makes the state of several `Value`s at once,
// from columns `first`, `first + step` and so on, and `result` makes the answer. If it IS_CENTRED
// it is given each element less the row's first, so that a large mean costs no digits.
#pragma once

#include "folds.cuh"

// The last step of a result: a mean's count, or a statistic's correction.
struct Affine {
  double divisor, offset;
};

template <typename T>
INLINE T scaled(T value, T factor) {
  return value * factor;
}

template <typename T>
INLINE Complex<T> scaled(Complex<T> value, T factor) {
  return {value.re * factor, value.im * factor};
}

// Sums, products, extremes and logic. A sum of floats is divided, which makes it a mean.
template <typename Op, typename T>
struct Folded : Op {
  using Value = T;
  using State = T;
  static constexpr bool IS_CENTRED = false;

  template <int N, typename Offset>
  static INLINE State of(const Array<T, N>& values, Offset, Offset) {
    return fold<Op>(values);
  }

  static INLINE T result(State total, Affine last) {
    if constexpr (same_type<Op, Sum> && is_complex<T>) {
      using Part = typename T::Part;
      return {total.re / Part(last.divisor), total.im / Part(last.divisor)};
    } else if constexpr (same_type<Op, Sum> && is_float<T>) {
      return total / T(last.divisor);
    } else {
      return total;
    }
  }
};

// The first of the largest or smallest elements, with its column. NaN wins.
template <bool LARGEST, typename T, typename Offset>
struct Best {
  using Value = T;
  struct State {
    T value;
    Offset column;
  };
  static constexpr bool IS_CENTRED = false;

  template <typename>
  static INLINE State identity() {
    return {Extreme<LARGEST>::template identity<T>(), ~Offset(0)};
  }

  template <int N>
  static INLINE State of(const Array<T, N>& values, Offset first, Offset step) {
    const T best = fold<Extreme<LARGEST>>(values);
    u32 place = N - 1;
#pragma unroll
    for (int i = N - 2; i >= 0; --i) {
      // A NaN equals nothing, but where there is one the best is a NaN too.
      if (values[i] == best || values[i] != values[i]) place = i;
    }
    return {best, first + place * step};
  }

  static INLINE State combine(State a, State b) {
    const bool keeps_a = a.column < b.column ? !beats(b.value, a.value) : beats(a.value, b.value);
    return {keeps_a ? a.value : b.value, keeps_a ? a.column : b.column};
  }

  static INLINE T result(State best, Affine) { return best.value; }

 private:
  static INLINE bool beats(T a, T b) { return !(LARGEST ? a <= b : a >= b) && b == b; }
};

// The sum of exponentials, scaled by the largest so that none overflows.
template <typename T, bool ROUGH>
struct LogSumExp {
  using Value = T;
  struct State {
    T top, sum;
  };
  static constexpr bool IS_CENTRED = false;

  template <typename>
  static INLINE State identity() {
    return {Largest::identity<T>(), 0};
  }

  template <int N, typename Offset>
  static INLINE State of(const Array<T, N>& values, Offset, Offset) {
    const T top = fold<Largest>(values);
    return {top, fold<Sum>(unrolled<N>([&](int i) { return below(values[i], top); }))};
  }

  static INLINE State combine(State a, State b) {
    const T top = Largest::combine(a.top, b.top);
    return {top, a.sum * below(a.top, top) + b.sum * below(b.top, top)};
  }

  static INLINE T result(State state, Affine) { return Math<>::log(state.sum) + state.top; }

 private:
  // An infinite top is the answer whatever the sum is, and must only not be taken from itself.
  static INLINE T below(T value, T top) {
    return exp_of_difference<ROUGH>(value - (Math<>::is_infinite(top) ? 0 : top));
  }
};

// The variance, or with ROOT the standard deviation, by Chan's merging of groups. `Real` is T, or
// the type of its parts.
template <typename T, typename Real, bool ROOT>
struct Variance {
  using Value = T;
  struct State {
    T mean;
    Real count, squares;  // Of the distances from the mean.
  };
  static constexpr bool IS_CENTRED = true;

  template <typename>
  static INLINE State identity() {
    return {};
  }

  template <int N, typename Offset>
  static INLINE State of(const Array<T, N>& values, Offset, Offset) {
    const T mean = scaled(fold<Sum>(values), Real(1) / N);
    Real squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) squares += inner(values[i] - mean, values[i] - mean);
    return {mean, N, squares};
  }

  static INLINE State combine(State a, State b) {
    const Real count = a.count + b.count;
    const T gap = b.mean - a.mean, shift = scaled(gap, share(b.count, count));
    return {a.mean + shift, count, a.squares + b.squares + inner(scaled(shift, a.count), gap)};
  }

  static INLINE Real result(State state, Affine last) {
    const Real variance = state.squares / Real(last.divisor);
    return ROOT ? Math<>::sqrt(variance) : variance;
  }

 private:
  static INLINE Real inner(T a, T b) {
    if constexpr (is_complex<T>) {
      return a.re * b.re + a.im * b.im;
    } else {
      return a * b;
    }
  }

  static INLINE Real share(Real part, Real whole) {
    whole = whole < 1 ? 1 : whole;
#ifdef __CUDA_ARCH__
    if constexpr (same_type<Real, float>) return __fdividef(part, whole);
#endif
    return part / whole;
  }
};

// Skewness for ORDER 3 and kurtosis for 4, by Pébay's merging of central moments. It works in
// doubles, as the fourth power of a float overflows from 4e9 on.
template <int ORDER>
struct StandardMoment {
  using Value = double;
  struct State {
    double count, mean, second, third, fourth;
  };
  static constexpr bool IS_CENTRED = true;

  template <typename>
  static INLINE State identity() {
    return {};
  }

  template <int N, typename Offset>
  static INLINE State of(const Array<double, N>& values, Offset, Offset) {
    State state = {N, fold<Sum>(values) / N};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const double distance = values[i] - state.mean, square = distance * distance;
      state.second += square;
      state.third += square * distance;
      state.fourth += square * square;
    }
    return state;
  }

  static INLINE State combine(State a, State b) {
    const double count = a.count + b.count, gap = b.mean - a.mean;
    const double shift = count ? gap * (b.count / count) : 0;
    a = about(a, -shift);
    b = about(b, gap - shift);
    return {count, a.mean, a.second + b.second, a.third + b.third, a.fourth + b.fourth};
  }

  static INLINE double result(State state, Affine last) {
    const double variance = state.second / state.count;
    const double ratio = ORDER == 3 ? state.third / state.second / Math<>::sqrt(variance)
                                    : state.fourth / state.second / variance;
    return ratio / last.divisor + last.offset;
  }

 private:
  // A group's moments about the point that lies `d` below its mean.
  static INLINE State about(State s, double d) {
    return {s.count, s.mean - d, s.second + s.count * d * d,
            s.third + d * (3 * s.second + s.count * d * d),
            s.fourth + d * (4 * s.third + d * (6 * s.second + s.count * d * d))};
  }
};
