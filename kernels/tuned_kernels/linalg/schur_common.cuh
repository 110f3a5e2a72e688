// What the kernel that finds a Schur form shares with the one that goes on from it.
#pragma once

#include "crew.cuh"
#include "failures.cuh"

// They continue `Cause`. `schur_problems.py` has their messages.
enum SchurCause {
  NOT_SEPARATED = NOT_CONVERGED + 1,
  NOT_A_SCHUR_FORM,
  NO_ROOT,
  NO_LOGARITHM,
  NOT_REAL,
  OVERFLOWS,
  SPLIT_BY_CUT,
};

// Below it, a number's rounding error is not a normal number.
template <typename R>
INLINE R underflow_level() {
  return two_to<R>(1 - Format<R>::BIAS) / Format<R>::EPSILON;
}

// What rounding may leave in a Schur form where a zero belongs.
template <typename R>
INLINE R rounding_level(int n, R largest) {
  return 2 * M::sqrt(R(n)) * Format<R>::EPSILON * largest;
}

// It brings a small matrix up to 1, but a large one down only as far as sums need, so that the
// small elements of a graded matrix do not vanish.
template <typename R>
INLINE R gentle_scale(R largest) {
  const int exponent = exponent_of(largest);
  return two_to<R>(exponent < 0 ? -exponent : smaller(Format<R>::BIAS - 24 - exponent, 0));
}

// `Crew::largest` of a matrix's elements.
template <typename T>
OUTLINE Real<T> largest_of(Crew& crew, i64& cell, Matrix<T> a) {
  return crew.largest(cell, a.rows, a.columns, [&](int i, int j) { return extent(a(i, j)); });
}

// One block calls `goes_on()`, and then the crew calls `step()`, until the first returns false.
// Returns the count of steps. `cell` must serve nothing else: it is written once, with the last
// round, so that a block that starts late counts the same rounds.
template <typename GoesOn, typename Step>
INLINE i64 repeat(Crew& crew, volatile i64& cell, GoesOn goes_on, Step step) {
  for (i64 round = 0;; ++round) {
    crew.one_block([&] {
      const bool is_last = !goes_on();
      if (threadIdx.x == 0 && (is_last || round == 0)) cell = is_last ? round : -1;
    });
    crew.wait();
    if (cell == round) return round;
    step();
  }
}
