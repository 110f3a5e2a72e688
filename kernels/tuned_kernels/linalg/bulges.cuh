// Implicit double-shift sweeps: Francis's for one matrix, and Moler and Stewart's for a pair.
//
// A pair of shifts makes a bulge at the top of the active block, and each step moves it down a
// line. Bulges that are three lines apart touch different rows and different columns, so a chain of
// them moves at once (Braman, Byers and Mathias, 2002).
#pragma once

#include "pencil.cuh"

constexpr int BULGE = 3;

// For a real matrix they are real, or else conjugate.
template <typename R>
struct Shifts {
  Complex<R> first, second;
};

// The active block has the lines from `low` to `high`. In a window, either may lie outside.
struct Sweep {
  int low, high, bulges;

  INLINE int steps() const { return high - low + BULGE * (bulges - 1); }
};

// A rotation of the last two of three lines, and then one of the first two.
template <typename T>
struct Turn {
  Givens<T> lower, upper;

  // It takes a column to (r, 0, 0), and the first element becomes r. Every step of a sweep waits
  // for this, so where no square leaves the range, the two roots are taken side by side.
  static INLINE Turn onto_first(Array<T, 3>& column) {
    using R = Real<T>;
    const R tail = squared(column[1]) + squared(column[2]), total = squared(column[0]) + tail;
    if (column[2] == T{} || !(tail > underflow_level<R>() && total < 1 / underflow_level<R>())) {
      const auto lower = Givens<T>::onto_first(column[1], column[2]);
      return {lower, Givens<T>::onto_first(column[0], column[1])};
    }
    const R over_tail = M::rsqrt(tail), over_total = M::rsqrt(total);
    R below = tail * over_tail, length = total * over_total;
    const auto lower = Givens<T>::of_length(column[1], column[2], below, over_tail);
    const auto upper = Givens<T>::of_length(column[0], convert<T>(below), length, over_total);
    column[0] = convert<T>(length);
    return {lower, upper};
  }

  INLINE Turn conjugated() const { return {lower.conjugated(), upper.conjugated()}; }

  INLINE void apply(T* first, int stride, bool has_third) const {
    T x = first[0], y = first[stride], z = has_third ? first[2 * stride] : T{};
    lower.apply(y, z);
    upper.apply(x, y);
    first[0] = x, first[stride] = y;
    if (has_third) first[2 * stride] = z;
  }
};

// A multiple of the first column of (m - first)(m - second), where m = a b^-1 from line k on.
template <typename T>
OUTLINE Array<T, 3> first_column(const Pencil<T>& p, int k, Shifts<Real<T>> shifts) {
  const auto m = quotient_at(p, k);
  const T below = p.is_pair() ? over_pivot(p, p.a(k + 2, k + 1), k + 1) : p.a(k + 2, k + 1);
  const auto first = as_complex(m.a) - shifts.first, second = as_complex(m.a) - shifts.second;
  const Real<T> scale = unit_scale(larger(extent(second), extent(m.c)));
  const T c = m.c * scale;
  return {convert<T>(first * (second * scale)) + m.b * c,
          convert<T>(first + (as_complex(m.d) - shifts.second)) * c, below * c};
}

// Takes the steps from `begin` up to `end`. The matrices lie by columns, all with one pitch.
template <typename T>
OUTLINE void chase(const Pencil<T>& p, Sweep sweep, const Shifts<Real<T>>* shifts, int begin,
                   int end) {
  T *const a = p.a.data, *const b = p.b.data, *const q = p.q.data, *const z = p.z.data;
  const int n = p.a.rows, pitch = p.a.across, vectors = p.z.rows;
  const bool is_pair = p.is_pair();
  const int lanes = blockDim.x >> ceil_log2(sweep.bulges);
  const int bulge = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  // Eigenvalues depend on the active block alone.
  const int top = vectors ? 0 : sweep.low, right_edge = vectors ? n : sweep.high + 1;
  __syncthreads();
#pragma unroll 1
  for (int step = begin; step < end; ++step) {
    const int k = sweep.low + step - BULGE * bulge;
    const bool is_live = bulge < sweep.bulges && k >= sweep.low && k < sweep.high;
    const bool has_third = k + 2 <= sweep.high;
    T* const source = a + k + (k - 1) * pitch;
    Array<T, 3> column = {};
    Turn<T> turn = {};
    if (is_live) {
      column = k == sweep.low ? first_column(p, k, shifts[bulge])
                              : Array<T, 3>{source[0], source[1], has_third ? source[2] : T{}};
      turn = Turn<T>::onto_first(column);
    }
    __syncthreads();

    if (is_live) {
      if (lane == 0 && k > sweep.low) {
        source[0] = column[0], source[1] = T{};
        if (has_third) source[2] = T{};
      }
      const int width = right_edge - k;
#pragma unroll 1
      for (int j = lane; j < width << is_pair; j += lanes) {
        turn.apply((j < width ? a + j * pitch : b + (j - width) * pitch) + k + k * pitch, 1,
                   has_third);
      }
    }
    turn = turn.conjugated();
    __syncthreads();

    if (is_pair) {
      if (is_live) {
#pragma unroll 1
        for (int i = lane; i < vectors; i += lanes) turn.apply(q + i + k * pitch, pitch, has_third);
        // The rows' turn left two elements below the diagonal of b, and the columns' clears them.
        const T* const middle = b + (k + 1) * (pitch + 1);
        T second = middle[0], beside = has_third ? middle[pitch] : T{};
        T third = has_third ? middle[pitch + 1] : T{};
        turn.lower = Givens<T>::onto_second(has_third ? middle[1] : T{}, third);
        turn.lower.apply(second, beside);
        turn.upper = Givens<T>::onto_second(middle[-pitch], second);
      }
      __syncthreads();
#pragma unroll 1
      for (int i = top + lane; is_live && i <= k + 1 + has_third; i += lanes) {
        turn.apply(b + i + k * pitch, pitch, has_third);
        if (i > k) b[i + k * pitch] = b[i + (i - 1) * pitch] = T{};
      }
    }

    if (is_live) {
      const int height = smaller(k + BULGE, sweep.high) + 1 - top;
#pragma unroll 1
      for (int i = lane; i < height + vectors; i += lanes) {
        turn.apply((i < height ? a + top + i : z + (i - height)) + k * pitch, pitch, has_third);
      }
    }
    __syncthreads();
  }
}
