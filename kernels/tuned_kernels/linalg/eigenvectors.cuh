// The eigenvectors of a complex Schur form. A thread finds each.
#pragma once

#include "blas.cuh"
#include "complex_form.cuh"

// Column k of x, by back substitution. As in LAPACK, a gap between eigenvalues is raised to the
// size of rounding, so a defective matrix gets vectors that are nearly parallel. The column is
// scaled down whenever it grows, and cannot overflow.
template <typename T>
INLINE void substitute_back(Matrix<T> t, Matrix<T> x, int k, Real<T> scale) {
  using R = Real<T>;
  const T value = t(k, k) * scale;
  const R least_gap = larger(Format<R>::EPSILON * extent(value), underflow_level<R>());
#pragma unroll 1
  for (int i = t.rows - 1; i >= 0; --i) {
    if (i >= k) {
      x(i, k) = convert<T>(i == k);
      continue;
    }
    T sum = {};
#pragma unroll 4
    for (int l = i + 1; l <= k; ++l) sum = sum + t(i, l) * scale * x(l, k);
    const T gap = value - t(i, i) * scale;
    const T found = x(i, k) = M::divide(sum, extent(gap) < least_gap ? convert<T>(least_gap) : gap);
    if (extent(found) <= 16) continue;
#pragma unroll 1
    for (int l = i; l <= k; ++l) x(l, k) = x(l, k) * unit_scale(extent(found));
  }
}

// Gives column k a length of 1, with its largest element real and positive.
template <typename T>
INLINE void normalise(Matrix<T> v, int k, bool is_real) {
  using R = Real<T>;
  R largest = 0, most = 0, total = 0;
  int place = 0;
#pragma unroll 1
  for (int i = 0; i < v.rows; ++i) largest = larger(largest, extent(v(i, k)));
  const R scale = unit_scale(largest);
#pragma unroll 1
  for (int i = 0; i < v.rows; ++i) {
    if (const R size = squared(v(i, k) * scale); size > most) most = size, place = i;
  }
  const T phase = over(M::conjugate(v(place, k) * scale), M::sqrt(most));
#pragma unroll 1
  for (int i = 0; i < v.rows; ++i) {
    T element = v(i, k) * scale * phase;
    if (is_real || i == place) element.im = 0;
    total += squared(v(i, k) = element);
  }
  const R reciprocal = 1 / M::sqrt(total);
#pragma unroll 1
  for (int i = 0; i < v.rows; ++i) v(i, k) = v(i, k) * reciprocal;
}

// It overwrites t. A real matrix gets real vectors, or exactly conjugate ones.
template <typename T>
OUTLINE void find_eigenvectors(Crew& crew, const ComplexForm<T>& form, Matrix<T> work,
                               Real<T> largest, bool is_real, const Planes<Real<T>>& vectors) {
  const int n = work.rows;
  // By rows, so that neighbouring threads read neighbouring elements.
  const Matrix<T> x = work.transposed(), v = form.t.transposed();
  crew.items(n, [&](int k) { substitute_back(form.t, x, k, unit_scale(largest)); });
  multiply(crew, v, ASSIGN, form.z, x);
  crew.items(n, [&](int k) { normalise(v, k, is_real && form.partners(k) == k); });
  crew.elements(n, n, [&](int i, int j) {
    vectors.set(i, j, is_real && form.partners(j) < j ? M::conjugate(v(i, j - 1)) : v(i, j));
  });
}
