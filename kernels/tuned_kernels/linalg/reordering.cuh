// Moving chosen eigenvalues to the top of a Schur form, by swapping neighbouring blocks.
#pragma once

#include "deflation.cuh"

// As in `schur_problems.py`.
enum Choice : u32 { NONE, LEFT_HALF, RIGHT_HALF, INSIDE_CIRCLE, OUTSIDE_CIRCLE, NOT_ZERO };

// `one` is the radius of the unit circle in the matrix's scale, and `zero` its rounding level.
template <typename R>
INLINE bool is_chosen(Choice choice, Complex<R> value, R one, R zero) {
  if (choice == LEFT_HALF || choice == RIGHT_HALF) return (value.re < 0) == (choice == LEFT_HALF);
  if (choice == NOT_ZERO) return extent(value) > zero;
  return (M::abs(value) <= one) == (choice == INSIDE_CIRCLE);
}

// The x of a11 x - x a22 = a12, for the blocks at line k, column by column. It is found by
// elimination with complete pivoting, where a pivot at the level of rounding is raised.
template <typename R>
INLINE Array<R, 4> solve_sylvester(const Matrix<R>& a, int k, int upper, int lower, R largest) {
  const int count = upper * lower, next = k + upper;
  const R scale = unit_scale(largest);
  R system[4][5];
  int pivots[4], free_columns = (1 << count) - 1;
#pragma unroll 1
  for (int e = 0; e < count * count; ++e) {
    const int row = e / count, column = e % count;
    const int i = row % upper, j = row / upper, l = column % upper, m = column / upper;
    const R element = (j == m ? a(k + i, k + l) : 0) - (i == l ? a(next + m, next + j) : 0);
    system[row][column] = element * scale, system[row][4] = a(k + i, next + j) * scale;
  }
#pragma unroll 1
  for (int step = 0; step < count; ++step) {
    int row = step, column = 0;
    R best = -1;
#pragma unroll 1
    for (int e = step * count; e < count * count; ++e) {
      const R size = M::fabs(system[e / count][e % count]);
      if (free_columns >> e % count & 1 && !(size <= best))
        best = size, row = e / count, column = e % count;
    }
    pivots[step] = column, free_columns ^= 1 << column;
#pragma unroll 1
    for (int j = 0; j < 5; ++j) {
      const R moved = system[row][j];
      system[row][j] = system[step][j], system[step][j] = moved;
    }
    if (best < Format<R>::EPSILON / 4) system[step][column] = Format<R>::EPSILON / 4;
#pragma unroll 1
    for (int i = step + 1; i < count; ++i) {
      const R factor = system[i][column] / system[step][column];
      for (int j = 0; j < 5; ++j) system[i][j] -= factor * system[step][j];
    }
  }
  Array<R, 4> x = {};
#pragma unroll 1
  for (int step = count - 1; step >= 0; --step) {
    R rest = system[step][4];
#pragma unroll 1
    for (int j = 0; j < count; ++j) rest -= system[step][j] * x[j];
    x[pivots[step]] = rest / system[step][pivots[step]];
  }
  return x;
}

// Swaps real blocks of which one or both are 2 × 2, as Bai and Demmel (1993) do. Returns false if
// that left more than rounding below the new blocks.
template <typename R>
OUTLINE bool swap_real_blocks(const Pencil<R>& p, int k, int upper, int lower) {
  const auto largest_in = [&](int top, int rows, int columns) {
    R largest = 0;
#pragma unroll 1
    for (int e = 0; e < rows * columns; ++e) {
      largest = M::maximum(largest, M::fabs(p.a(top + e % rows, k + e / rows)));
    }
    return largest;
  };
  const R largest = largest_in(k, upper + lower, upper + lower);
  const auto x = solve_sylvester(p.a, k, upper, lower, largest);
  // The columns of (-x, 1) span the lower block's invariant subspace, which is rotated to the top.
  R basis[2][4] = {};
#pragma unroll 1
  for (int e = 0; e < upper * lower; ++e) {
    basis[e / upper][e % upper] = -x[e], basis[e / upper][upper + e / upper] = 1;
  }
#pragma unroll 1
  for (int e = 0; e < upper * lower; ++e) {
    const int j = e / upper, i = j + upper - 1 - e % upper;
    const auto rotation = givens(basis[j][i], basis[j][i + 1]);
    for (auto& column : basis) rotation.apply(column[i], column[i + 1]);
    rotate_both(p, k + i, rotation);
  }
  if (!(largest_in(k + lower, upper, lower) <= 20 * Format<R>::EPSILON * largest)) return false;
  by_one_thread([&] {
#pragma unroll 1
    for (int e = 0; e < upper * lower; ++e) p.a(k + lower + e % upper, k + e / upper) = 0;
  });
  if (lower == 2) standardise(p, k);
  if (upper == 2) standardise(p, k + lower);
  return true;
}

template <typename T>
INLINE bool swap_blocks(const Pencil<T>& p, int k, int upper, int lower) {
  if constexpr (!is_complex<T>) {
    if (upper + lower > 2) return swap_real_blocks(p, k, upper, lower);
  }
  const auto m = block_at(p.a, k);
  rotate_both(p, k, givens(m.b, m.d - m.a));
  by_one_thread([&] { p.a(k, k) = m.d, p.a(k + 1, k + 1) = m.a, p.a(k + 1, k) = T{}; });
  return true;
}

// Moves the lines that are `chosen` up, with their marks. Returns whether every swap was stable.
template <typename T>
OUTLINE bool move_chosen_up(const Pencil<T>& p, int* chosen) {
  const int n = p.a.rows;
  int placed = 0;
  for (int k = 0, size; k < n; k += size) {
    size = 1 + (k + 1 < n && p.a(k + 1, k) != T{});
    if (!chosen[k]) continue;
    for (int at = k, above; at > placed; at -= above) {
      above = 1 + (at - 2 >= placed && p.a(at - 1, at - 2) != T{});
      if (!swap_blocks(p, at - above, above, size)) return false;
    }
    placed += size;
  }
  __syncthreads();
  for_range(0, n, [&](int k) { chosen[k] = k < placed; });
  return true;
}
