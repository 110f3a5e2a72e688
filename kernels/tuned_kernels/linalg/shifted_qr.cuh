// The QR iteration, or for a pair the QZ iteration, by one block in shared memory.
#pragma once

#include "bulges.cuh"
#include "deflation.cuh"

// Shifts near line k that owe nothing to the eigenvalues. They break the symmetry that stalls a
// matrix such as a cyclic permutation, and differ each time so that no cycle repeats.
template <typename T>
OUTLINE Shifts<Real<T>> exceptional_shifts(const Pencil<T>& p, int k, int stalled) {
  using R = Real<T>;
  const auto m = quotient_at(p, k - 1);
  const R size = extent(m.c) + extent(quotient_at(p, k - 2).c);
  const Complex<R> away = {size * (R(0.8) - stalled % 47 * R(0.011)), size * R(0.6)};
  return {as_complex(m.d) + away, as_complex(m.d) + M::conjugate(away)};
}

// The eigenvalues of the block that ends at k if they are conjugate, or else the nearer one twice.
template <typename T>
INLINE Shifts<Real<T>> usual_shifts(const Pencil<T>& p, int k) {
  const auto found = eigenvalues_of(quotient_at(p, k - 1));
  return {!is_complex<T> && found.first.im != 0 ? found.first : found.second, found.second};
}

// Takes a Hessenberg form to a Schur form. Returns whether it converged.
template <typename T>
OUTLINE bool iterate(const Pencil<T>& p) {
  for (int high = p.a.rows - 1, stalled = 0; high > 0;) {
    const int low = split(p, high, stalled);
    bool is_finished = low == high;
    if (!is_finished) {
      if (++stalled > MOST_STALLED) return false;
      if (const int infinite = last_infinite(p, low, high); infinite >= 0) {
        push_infinite(p, infinite, low, high);
      } else if (high - low > 1) {
        const auto shifts = stalled % 10 ? usual_shifts(p, high) : exceptional_shifts(p, high, stalled);
        const Sweep sweep = {low, high, 1};
        chase(p, sweep, &shifts, 0, sweep.steps());
      } else if (p.is_pair()) {
        is_finished = standardise_pair(p, low);
      } else {
        standardise(p, low), is_finished = true;
      }
    }
    if (is_finished) high = low - 1, stalled = 0;
  }
  return true;
}
