// What softmax and the norms compute, for a `Row` that is held or read again. `row.total<Op>(f)`
// combines `f` of every element, and `row.write(f)` stores it, times any weight and plus any bias.
#pragma once

#include "../reduce/folds.cuh"

// A row of -inf, or one with +inf or NaN, gives NaN throughout, as in PyTorch.
template <bool LOG, bool ROUGH>
struct Softmax {
  // A cluster could meet once, with sums below each block's own maximum. That measured slower.
  template <typename Row, typename T>
  static INLINE void apply(Row& row, T) {
    const T top = row.template total<Largest>([](T x) { return x; });
    const auto power = [&](T x) { return exp_of_difference<ROUGH>(x - top); };
    const T sum = row.template total<Sum>(power), scale = LOG ? Math<>::log(sum) : 1 / sum;
    row.write([&](T x) { return LOG ? x - top - scale : power(x) * scale; });
  }
};

// Layer norm if CENTRED, and else RMS norm.
//
// The variance comes from a second pass, over distances from the mean. Those are measured from the
// row's first element, so that the mean keeps its digits however far it is from zero. A row whose
// squares overflow is measured again at a smaller scale, which is a power of two and so exact.
template <bool CENTRED>
struct Norm {
  template <typename Row, typename T>
  static INLINE void apply(Row& row, T eps) {
    const auto frame = measure(row, T(1));
    const bool overflows = frame.variance - frame.variance != 0;
    // Each warp holds all of its block's rows or shares none, so they agree on the barriers.
    if (!__any_sync(ALL_LANES, overflows)) return write(row, frame, eps);
    constexpr T SMALL = sizeof(T) == 4 ? 0x1p-96 : 0x1p-768;
    auto again = row.reread();
    write(again, measure(again, overflows ? SMALL : T(1)), eps);
  }

 private:
  template <typename T>
  struct Frame {
    T scale, origin, mean, variance;

    INLINE T distance(T x) const { return CENTRED ? x * scale - origin - mean : x * scale; }
  };

  template <typename Row, typename T>
  static INLINE Frame<T> measure(Row& row, T scale) {
    Frame<T> frame = {scale, row.first * scale, 0};
    const auto distance = [&](T x) { return frame.distance(x); };
    const auto square = [&](T x) { return distance(x) * distance(x); };
    if constexpr (CENTRED) frame.mean = row.template total<Sum>(distance) * row.share;
    frame.variance = row.template total<Sum>(square) * row.share;
    return frame;
  }

  template <typename Row, typename T>
  static INLINE void write(Row& row, const Frame<T>& frame, T eps) {
    const T factor = Math<>::rsqrt(frame.variance + eps * frame.scale * frame.scale);
    row.write([&](T x) { return frame.distance(x) * factor; });
  }
};
