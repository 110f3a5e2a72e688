// The QR iteration, or for a pair the QZ iteration, by one block in shared memory.
#pragma once

#include "bulges.cuh"
#include "deflation.cuh"

// The eigenvalues of the block that ends at k if they are conjugate, or else the nearer one twice.
template <typename T>
INLINE Shifts<Real<T>> usual_shifts(const Pencil<T>& p, int k) {
  const auto found = eigenvalues_of(quotient_at(p, k - 1));
  return {!is_complex<T> && found.first.im != 0 ? found.first : found.second, found.second};
}

// Shifts that break the symmetry which stalls the usual ones. Odd attempts stray as far as the
// subdiagonal is large, which frees a cyclic permutation. Even ones start from the usual shifts, to
// part two pairs of eigenvalues that lie on either side of them (Day, 1996).
template <typename T>
OUTLINE Shifts<Real<T>> exceptional_shifts(const Pencil<T>& p, int k, int attempt) {
  using R = Real<T>;
  const auto m = quotient_at(p, k - 1);
  const auto last = as_complex(m.d);
  const Shifts<R> from = attempt % 2 ? Shifts<R>{last, last} : usual_shifts(p, k);
  const R own = attempt % 2 ? extent(m.c) : extent(from.first - last);
  const R size = own + extent(quotient_at(p, k - 2).c);
  const Complex<R> away = {size * (R(0.8) - attempt % 61 * R(0.011)), size * R(0.6)};
  // For a real matrix the two stay conjugate.
  return {from.first + away, from.second + M::conjugate(away)};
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
        const auto shifts =
            stalled % 10 ? usual_shifts(p, high) : exceptional_shifts(p, high, stalled / 10);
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
