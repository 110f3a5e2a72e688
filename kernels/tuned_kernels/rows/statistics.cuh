// What softmax and the norms find out about a `SharedRow`, for their results and their gradients.
#pragma once

#include "../scan/scaled.cuh"
#include "shared_row.cuh"

// Whether to take a rare path. Each warp holds all of its block's rows or shares none, so they
// agree on the barriers.
INLINE bool any_row(bool needs_it) { return __any_sync(ALL_LANES, needs_it); }

// Values that have the same maximum as a pack's. Halves are compared two at a time, as they lie.
template <typename Stored, typename Values>
INLINE Values contenders(const Stored&, const Values& values) {
  return values;
}

#if __CUDA_ARCH__ >= 800
template <typename Element>
INLINE auto contenders(const Array<Element, 8>& stored, const Array<float, 8>& values) {
  if constexpr (sizeof(Element) == 2) {
    auto pairs = bit_cast<Array<u32, 4>>(stored);
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      if constexpr (same_type<Element, Half>) {
        asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pairs[0]) : "r"(pairs[i]));
      } else {
        asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pairs[0]) : "r"(pairs[i]));
      }
    }
    return widened<float>(bit_cast<Array<Element, 2>>(pairs[0]));
  } else {
    return values;
  }
}
#endif

// A row of -inf, or one with +inf or NaN, gives NaN throughout, as in PyTorch.
template <typename T, bool ROUGH>
struct Exponentials {
  T top, sum;

  // A cluster could meet once, with sums below each block's own maximum. That measured slower.
  template <typename Row>
  INLINE explicit Exponentials(const Row& row) {
    top = row.template total_by_packs<Largest>(
        [](const auto&, auto, const auto& stored, const auto& values) {
          if constexpr (Row::KEPT == Kept::computed) {
            return values;
          } else {
            return contenders(stored, values);
          }
        });
    sum = row.template total<Sum>([&](T x) { return of(x); });
  }

  INLINE T of(T x) const { return exp_of_difference<ROUGH>(x - top); }
};

// What brings a row to variance 1, and if CENTRED to mean 0.
//
// The variance comes from a second pass, over distances from the mean. Those are measured from the
// row's first element, so that the mean keeps its digits however far it is from zero. A row whose
// squares overflow or underflow is measured again at another scale, which is a power of two and so
// exact. One whose first element is an outlier is measured again from its mean.
template <typename T, bool CENTRED>
class Frame {
 public:
  // Calls `use(row, frame)`, with the row as it is then held.
  template <typename Row, typename Use>
  static INLINE void measure(const Row& row, double eps, Use use) {
    const Frame frame(row, row.first, 1, 1, eps);
    const bool overflows = frame.variance - frame.variance != 0;
    const bool underflows = frame.variance + T(eps) < SMALLEST_NORMAL<T>;
    const bool is_far = CENTRED && frame.offset * frame.offset > 64 * frame.variance;
    if (!any_row(overflows || underflows || is_far)) return use(row, frame);
    constexpr T SMALL = sizeof(T) == 4 ? 0x1p-96 : 0x1p-768;
    const auto again = row.reread();
    const T mean = frame.origin + frame.offset;
    const bool moves = CENTRED && (overflows || is_far) && mean - mean == 0;
    const T shrink = overflows ? SMALL : 1, stretch = underflows ? 1 / SMALL : 1;
    use(again, Frame(again, moves ? mean : row.first, shrink, stretch, eps));
  }

  // With no mean to take away, a small element keeps the digits that shrinking would cost it.
  INLINE T normalised(T x) const {
    return CENTRED ? distance(x) * factor : x * stretch * (factor * shrink);
  }
  INLINE T mean() const { return (origin + offset / stretch) / shrink; }
  INLINE T over_deviation(T value) const { return value * (factor * shrink) * stretch; }

 private:
  // Elements shrink before their differences can overflow, and it is those that are stretched.
  T shrink, stretch, origin, offset, variance, factor;

  template <typename Row>
  INLINE Frame(const Row& row, T from, T shrink, T stretch, double eps)
      : shrink(shrink), stretch(stretch), origin(CENTRED ? from * shrink : 0), offset(0) {
    if constexpr (CENTRED) {
      offset = row.template total<Sum>([&](T x) { return distance(x); }) * row.share;
    }
    variance = row.template total<Sum>([&](T x) { return distance(x) * distance(x); }) * row.share;
    const T scale = shrink * stretch;
    factor = Math<>::rsqrt(variance + T(eps * scale * scale));
  }

  INLINE T distance(T x) const { return (x * shrink - origin) * stretch - offset; }
};
