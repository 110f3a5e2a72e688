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

  // Turns the three elements from `first_of(i)` on, for each i from `begin` in steps of `lanes`.
  // Two lines at a time, so that the second does not wait for the first.
  template <typename First>
  INLINE void apply(int begin, int end, int lanes, First first_of, int stride,
                    bool has_third) const {
#pragma unroll 1
    for (int i = begin; i < end; i += 2 * lanes) {
      const auto exists = [&](int e) { return i + e * lanes < end; };
      const auto firsts = unrolled<2>([&](int e) { return first_of(i + e * lanes); });
      auto lines = unrolled<2>([&](int e) {
        const T* const first = firsts[e];
        if (!exists(e)) return Array<T, 3>{};
        return Array<T, 3>{first[0], first[stride], has_third ? first[2 * stride] : T{}};
      });
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        lower.apply(lines[e][1], lines[e][2]);
        upper.apply(lines[e][0], lines[e][1]);
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (exists(e)) firsts[e][0] = lines[e][0], firsts[e][stride] = lines[e][1];
        if (exists(e) && has_third) firsts[e][2 * stride] = lines[e][2];
      }
    }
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

// The same address, in a form that lets the compiler use the instructions for shared memory.
template <typename T>
INLINE T* in_shared(T* address) {
  return dynamic_shared<T>() + int(address - dynamic_shared<T>());
}

// Takes the steps from `begin` up to `end`. The matrices lie in shared memory, by columns, all with
// one pitch.
template <typename T>
OUTLINE void chase(const Pencil<T>& p, Sweep sweep, const Shifts<Real<T>>* shifts, int begin,
                   int end) {
  T *const a = in_shared(p.a.data), *const b = in_shared(p.b.data);
  T *const q = in_shared(p.q.data), *const z = in_shared(p.z.data);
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
      const auto column_of = [&](int j) {
        return (j < width ? a + j * pitch : b + (j - width) * pitch) + k + k * pitch;
      };
      turn.apply(lane, width << is_pair, lanes, column_of, 1, has_third);
    }
    turn = turn.conjugated();
    __syncthreads();

    if (is_pair) {
      if (is_live) {
        turn.apply(
            lane, vectors, lanes, [&](int i) { return q + i + k * pitch; }, pitch, has_third);
        // The rows' turn left two elements below the diagonal of b, and the columns' clears them.
        const T* const middle = b + (k + 1) * (pitch + 1);
        T second = middle[0], beside = has_third ? middle[pitch] : T{};
        T third = has_third ? middle[pitch + 1] : T{};
        turn.lower = Givens<T>::onto_second(has_third ? middle[1] : T{}, third);
        turn.lower.apply(second, beside);
        turn.upper = Givens<T>::onto_second(middle[-pitch], second);
      }
      __syncthreads();
      const int bottom = is_live ? k + 2 + has_third : top;
      turn.apply(
          top + lane, bottom, lanes, [&](int i) { return b + i + k * pitch; }, pitch, has_third);
#pragma unroll 1
      for (int i = k + 1; i < bottom && is_live; ++i) {
        if ((i - top & lanes - 1) == lane) b[i + k * pitch] = b[i + (i - 1) * pitch] = T{};
      }
    }

    if (is_live) {
      const int height = smaller(k + BULGE, sweep.high) + 1 - top;
      const auto row_of = [&](int i) {
        return (i < height ? a + top + i : z + (i - height)) + k * pitch;
      };
      turn.apply(lane, height + vectors, lanes, row_of, pitch, has_third);
    }
    __syncthreads();
  }
}
