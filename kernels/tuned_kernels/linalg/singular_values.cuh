// What a call wants from a singular value decomposition. See `singular_values.py`.
#pragma once

#include "matrix.cuh"

// LEAST_SQUARES solves a x = b, and TRANSPOSED_LEAST_SQUARES a^T x = b.
enum Goal { FACTORS, PSEUDO_INVERSE, LEAST_SQUARES, TRANSPOSED_LEAST_SQUARES };

template <typename R, int RANK>
struct Tolerance {
  Batch<R, RANK> tensor;
  double number;

  INLINE R operator[](const Position<RANK>& at) const {
    return tensor.first.data ? tensor[at].get(0) : R(number);
  }
};

// Singular values up to max(absolute, relative × the largest) count as zero.
template <typename R, int RANK>
struct Cutoff {
  Tolerance<R, RANK> absolute, relative;
  u64 relative_yields;  // Whether a positive absolute tolerance stands alone.

  // `values` are the n singular values, in descending order, of the matrix times `scale`.
  INLINE int rank(const Position<RANK>& at, const R* values, int n, R scale) const {
    const R least = absolute[at], share = relative_yields && least > 0 ? 0 : relative[at];
    const R cutoff = n ? larger(larger(least * scale, share * values[0]), R(0)) : 0;
    int count = 0;
    while (count < n && values[count] > cutoff) ++count;
    return count;
  }
};
