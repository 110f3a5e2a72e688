// Balancing, after Parlett and Reinsch (1969). One block does it.
#pragma once

#include "pencil.cuh"

// The lines from `begin` up to `end` are those whose eigenvalues no permutation isolates.
struct Core {
  int begin, end;
};

// Finds the order of rows and columns that makes `a` triangular at its ends. A line that is alone
// in its row goes last, and one that is alone in its column goes first.
template <typename T>
INLINE Core isolate(Matrix<T> a, int* order, int* in_row, int* in_column) {
  const int n = a.rows;
  for_range(0, n, [&](int i) {
    int across = 0, down = 0;
#pragma unroll 4
    for (int j = 0; j < n; ++j)
      across += j != i && a(i, j) != T{}, down += j != i && a(j, i) != T{};
    in_row[i] = across, in_column[i] = down;
  });
  Core core = {0, n};
  for (;;) {
    const int key = largest_key(0, n, [&](int i) {
      return in_row[i] == 0 ? n + i : in_column[i] == 0 ? n - 1 - i : -1;
    });
    if (key < 0) break;
    const int line = key < n ? n - 1 - key : key - n, place = key < n ? core.begin++ : --core.end;
    for_range(0, n, [&](int i) {
      if (i == line) order[place] = line, in_row[i] = in_column[i] = -1;
      in_row[i] -= a(i, line) != T{}, in_column[i] -= a(line, i) != T{};
    });
  }
  by_one_thread([&] {
    for (int i = 0, place = core.begin; i < n; ++i) {
      if (in_row[i] > 0) order[place++] = i;
    }
  });
  return core;
}

// Multiplies each column of the core by a power of two and divides its row, until the two have like
// norms. The norms include the diagonal, without which balancing can spoil the eigenvectors (James,
// Langou and Lowery, 2014).
template <typename T>
INLINE void equalise_norms(Matrix<T> a, Core core, int* exponents) {
  using R = Real<T>;
  constexpr int MOST_SWEEPS = 100, MOST_EXPONENT = Format<R>::BIAS - 26;
  bool has_changed = true;
  for (int sweep = 0; has_changed && sweep < MOST_SWEEPS; ++sweep) {
    has_changed = false;
    for (int k = core.begin; k < core.end; ++k) {
      const int so_far = exponents[k];
      Complex<R> sums = {};
      for_range(0, a.rows,
                [&](int i) { sums = sums + Complex<R>{extent(a(i, k)), extent(a(k, i))}; });
      sums = across_block<Sum>(sums);
      const R column = sums.re, row = sums.im;
      const int wanted = so_far + (exponent_of(row) - exponent_of(column)) / 2;
      const int change =
          held_exponent<R>(larger(-MOST_EXPONENT, smaller(wanted, MOST_EXPONENT)) - so_far);
      const R up = two_to<R>(change), down = two_to<R>(-change);
      if (!is_finite(column + row) || column * up + row * down >= R(0.95) * (column + row))
        continue;
      for_range(0, a.rows, [&](int i) {
        if (i == k) exponents[k] = so_far + change;
        if (i != k) a(i, k) = a(i, k) * up, a(k, i) = a(k, i) * down;
      });
      __syncthreads();
      has_changed = true;
    }
  }
}

// Makes a = z^-1 given z, where z permutes, and also scales if it need not stay orthogonal.
// `work` has three columns.
template <typename T>
OUTLINE void balance(const Pencil<T>& p, Matrix<T> given, Matrix<int> work, bool scales) {
  const int n = given.rows;
  int *order = &work(0, 0), *exponents = &work(0, 1);
  const Core core = isolate(given, order, &work(0, 1), &work(0, 2));
  for_range(0, n, [&](int i) { exponents[i] = 0; });
  for_elements(n, n, [&](int i, int j) { p.a(i, j) = given.get(order[i], order[j]); });
  __syncthreads();
  if (scales) equalise_norms(p.a, core, exponents);
  for_elements(p.z.rows, p.z.columns, [&](int i, int j) {
    p.z(i, j) = convert<T>(i == order[j] ? two_to<Real<T>>(exponents[j]) : 0);
  });
}
