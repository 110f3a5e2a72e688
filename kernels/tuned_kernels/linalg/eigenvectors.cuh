// The eigenvectors of a complex Schur form. A team finds each, and a lane keeps to its own rows.
#pragma once

#include "blas.cuh"
#include "complex_form.cuh"

// Up to this size, a matrix has columns enough for single threads.
constexpr int LONGEST_FOR_THREADS = 64;

// A phase of `visit(k, team)` for each of n columns.
template <typename Visit>
INLINE void for_columns(Crew& crew, int n, Visit visit) {
  const int width = n > LONGEST_FOR_THREADS ? blockDim.x / WARP : blockDim.x;
  crew.tiles(1, n, 1, width, [&](int, int left) {
    for_teams(smaller(width, n - left), n, [&](int k, Team team) { visit(left + k, team); });
  });
}

template <typename T>
INLINE T largest_in(Team team, T value) {
#pragma unroll 1
  for (int step = 1; step < team.lanes; step *= 2) value = larger(value, team.other(value, step));
  return value;
}

// Column k of x, by back substitution. As in LAPACK, a gap between eigenvalues is raised to the
// size of rounding, so a defective matrix gets vectors that are nearly parallel. The column is
// scaled down whenever it grows, and cannot overflow.
template <typename T>
INLINE void substitute_back(Team team, Matrix<T> t, Matrix<T> x, int k, Real<T> scale) {
  using R = Real<T>;
  const T value = t(k, k) * scale;
  const R least_gap = larger(Format<R>::EPSILON * extent(value), underflow_level<R>());
  const auto own_from = [&](int i) { return i + (team.lane - i & team.lanes - 1); };
#pragma unroll 1
  for (int i = own_from(k); i < t.rows; i += team.lanes) x(i, k) = convert<T>(i == k);
#pragma unroll 1
  for (int i = k - 1; i >= 0; --i) {
    const T gap = value - t(i, i) * scale;
    T sum = {};
#pragma unroll 4
    for (int l = own_from(i + 1); l <= k; l += team.lanes) sum = sum + t(i, l) * scale * x(l, k);
    const T found = M::divide(team.sum(sum), extent(gap) < least_gap ? convert<T>(least_gap) : gap);
    if (own_from(i) == i) x(i, k) = found;
    if (extent(found) <= 16) continue;
#pragma unroll 1
    for (int l = own_from(i); l <= k; l += team.lanes)
      x(l, k) = x(l, k) * unit_scale(extent(found));
  }
}

// Gives column k a length of 1, with its largest element real and positive.
template <typename T>
INLINE void normalise(Team team, Matrix<T> v, int k, bool is_real) {
  using R = Real<T>;
  const auto for_own = [&](auto visit) {
#pragma unroll 1
    for (int i = team.lane; i < v.rows; i += team.lanes) visit(i, v(i, k));
  };
  R largest = 0, own_most = 0, total = 0;
  int own_place = 0;
  T pivot = {};
  for_own([&](int, T element) { largest = larger(largest, extent(element)); });
  const R scale = unit_scale(largest_in(team, largest));
  for_own([&](int i, T element) {
    element = element * scale;
    if (squared(element) > own_most) own_most = squared(element), own_place = i, pivot = element;
  });
  const R most = largest_in(team, own_most);
  const int place = -largest_in(team, own_most == most ? -own_place : -v.rows);
  pivot = team.sum(own_place == place ? pivot : T{});
  const T phase = over(M::conjugate(pivot), M::sqrt(most));
  for_own([&](int i, T& element) {
    element = element * scale * phase;
    if (is_real || i == place) element.im = 0;
    total += squared(element);
  });
  const R reciprocal = 1 / M::sqrt(team.sum(total));
  for_own([&](int, T& element) { element = element * reciprocal; });
}

// It overwrites t. A real matrix gets real vectors, or exactly conjugate ones.
template <typename T>
OUTLINE void find_eigenvectors(Crew& crew, const ComplexForm<T>& form, Matrix<T> work,
                               Real<T> largest, bool is_real, const Planes<Real<T>>& vectors) {
  const int n = work.rows;
  // Neighbouring threads read neighbouring elements.
  const bool is_by_rows = n <= LONGEST_FOR_THREADS;
  const Matrix<T> x = is_by_rows ? work.transposed() : work;
  const Matrix<T> v = is_by_rows ? form.t.transposed() : form.t;
  for_columns(crew, n,
              [&](int k, Team team) { substitute_back(team, form.t, x, k, unit_scale(largest)); });
  multiply(crew, v, ASSIGN, form.z, x);
  for_columns(crew, n,
              [&](int k, Team team) { normalise(team, v, k, is_real && form.partners(k) == k); });
  crew.elements(n, n, [&](int i, int j) {
    vectors.set(i, j, is_real && form.partners(j) < j ? M::conjugate(v(i, j - 1)) : v(i, j));
  });
}
