// LU's method: Gaussian elimination with partial pivoting, a panel at a time.
//
// A panel's exchanges of rows apply to it and to later columns, and are kept as one permutation, so
// that all its rows move at once. Row p of the head comes from `notes[2 * p]`, and the row that was
// there goes to `notes[2 * p + 1]`. No other row moves.
#pragma once

#include "panels.cuh"

// Of equal sizes the first row wins, and NaN is the largest.
struct Candidate {
  i64 size, row;

  static INLINE Candidate combine(Candidate a, Candidate b) {
    return a.size > b.size || (a.size == b.size && a.row < b.row) ? a : b;
  }
};

template <typename T>
struct Elimination {
  using Element = T;
  using Note = i32;
  static constexpr int NOTES = 2;

  // Calls `found(p, pivot)` in one thread for each column.
  template <typename Found>
  static INLINE void factor(const Panel<T, Note>& panel, Found found) {
    __shared__ T pivot_row[PANEL];
    __shared__ i32 chosen[PANEL];
    const Dense<T> a = panel.columns;
    const i32 own = panel.first + threadIdx.x;  // A thread keeps its rows from step to step.
    Candidate best = {-1, 0};
    for (i32 i = own; i < panel.height; i += blockDim.x) {
      best = Candidate::combine(best, {bits_of(extent(a(i, 0))), i});
    }
    for (i32 p = 0; p < panel.count(); ++p) {
      const i32 diagonal = panel.first + p;
      const i32 row = across_block<Candidate>(best, panel.height - panel.first).row;
      if (const i32 w = threadIdx.x; w < PANEL) {
        const T lower = a(row, w), upper = a(diagonal, w);
        a(row, w) = upper;
        a(diagonal, w) = pivot_row[w] = lower;
        if (w == p) chosen[p] = row, found(p, lower);
      }
      __syncthreads();
      const T pivot = pivot_row[p];
      best = {-1, 0};
      for (i32 i = own; i < panel.height; i += blockDim.x) {
        if (i <= diagonal) continue;
        const auto old = unrolled<PANEL>([&](int w) { return w > p ? a(i, w) : T{}; });
        const T multiplier = pivot == T{} ? T{} : M::divide(a(i, p), pivot);
        a(i, p) = multiplier;
#pragma unroll
        for (int w = 1; w < PANEL; ++w) {
          if (w <= p) continue;
          const T element = a(i, w) = old[w] - multiplier * pivot_row[w];
          if (w == p + 1) best = Candidate::combine(best, {bits_of(extent(element)), i});
        }
      }
    }
    if (const i32 p = threadIdx.x; p < panel.count()) {
      const auto exchanged = [&](i32 row, i32 step) {
        const i32 diagonal = panel.first + step;
        return row == diagonal ? chosen[step] : row == chosen[step] ? diagonal : row;
      };
      i32 source = panel.first + p, destination = source;
      for (i32 step = 0; step < panel.count(); ++step) {
        source = exchanged(source, panel.count() - 1 - step);
        destination = exchanged(destination, step);
      }
      panel.notes[2 * p] = source;
      panel.notes[2 * p + 1] = destination;
    }
  }

  // Does to a strip what `factor` did to the panel, and ends with a barrier.
  template <int W>
  static INLINE void apply(const Panel<T, Note>& panel, Dense<T> strip, Head<T, W>& head) {
    const i32 first = panel.first, count = panel.count();
    head.for_each(count, [&](i32 p, i32 w) {
      head.rows[p][w] = strip(panel.notes[2 * p], w);
      head.displaced[p][w] = strip(first + p, w);
    });
    head.template solve<false, Diagonal::ones>(
        count, [&](i32 p, i32 q) { return panel.columns(first + p, q); });
    head.for_each(count, [&](i32 p, i32 w) {
      const i32 destination = panel.notes[2 * p + 1];
      strip(first + p, w) = head.rows[p][w];
      if (destination >= panel.end) strip(destination, w) = head.displaced[p][w];
    });
    __syncthreads();
    head.update(strip, panel.end, panel.height, count, panel.columns);
  }

  template <int W>
  static INLINE void apply_adjoint(const Panel<T, Note>& panel, Dense<T> strip, Head<T, W>& head) {
    const i32 first = panel.first, count = panel.count();
    inner_products<W>(count, panel.end, panel.height, panel.columns, strip,
                      [&](i32 p, int w, T sum) { head.rows[p][w] = strip(first + p, w) - sum; });
    head.for_each(count,
                  [&](i32 p, i32 w) { head.displaced[p][w] = strip(panel.notes[2 * p + 1], w); });
    head.template solve<true, Diagonal::ones>(
        count, [&](i32 p, i32 q) { return M::conjugate(panel.columns(first + q, p)); });
    head.for_each(count, [&](i32 p, i32 w) {
      strip(panel.notes[2 * p], w) = head.rows[p][w];
      if (panel.notes[2 * p + 1] >= panel.end) strip(first + p, w) = head.displaced[p][w];
    });
    __syncthreads();
  }
};
