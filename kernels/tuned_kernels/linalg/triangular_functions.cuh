// The square root and the logarithm of a complex upper triangle.
#pragma once

#include "blas.cuh"
#include "complex_form.cuh"

// Calls `use(i, j, sum)` for each element of a triangle, where `sum` adds up `term(i, k, j)` over
// i < k <= j. It goes one diagonal at a time, so a term may read what lies on earlier ones.
template <typename Term, typename Use>
INLINE void by_diagonals(Crew& crew, int n, Term term, Use use) {
  for (int d = 0; d < n; ++d) {
    crew.column_sums(
        d, n - d, [&](int l, int i) { return term(i, i + 1 + l, i + d); },
        [&](int i, auto sum) { use(i, i + d, sum); });
  }
}

// Replaces t with its principal root (Björck and Hammarling, 1983). Between two zero eigenvalues,
// what is left must be at most `zero`. If it is not, there is no such root, and t is not finite.
template <typename T>
OUTLINE void take_root(Crew& crew, Matrix<T> t, Real<T> zero) {
  by_diagonals(
      crew, t.rows, [&](int i, int k, int j) { return k < j ? t(i, k) * t(k, j) : T{}; },
      [&](int i, int j, T sum) {
        const T rest = t(i, j) - sum, divisor = t(i, i) + t(j, j);
        if (i == j) {
          t(i, j) = principal_root(rest);
        } else {
          // Between eigenvalues that are rounding errors, the quotient would magnify another.
          const bool is_noise = extent(divisor) <= M::sqrt(zero) && extent(rest) <= zero;
          t(i, j) = is_noise ? T{} : M::divide(rest, divisor);
        }
      });
}

// The matrix constant + slope t.
template <typename R>
struct Linear {
  R constant, slope;
};

// The triangle of y becomes the quotient of two linear functions of t.
template <typename T, typename R>
OUTLINE void divide_linear(Crew& crew, Matrix<T> y, Matrix<T> t, Linear<R> above, Linear<R> below) {
  by_diagonals(
      crew, t.rows, [&](int i, int k, int j) { return t(i, k) * below.slope * y(k, j); },
      [&](int i, int j, T sum) {
        const T given = t(i, j) * above.slope + T{i == j ? above.constant : 0};
        y(i, j) = M::divide(given - sum, t(i, i) * below.slope + T{below.constant});
      });
}

// Replaces f with z f z^H.
template <typename T>
OUTLINE void transform_back(Crew& crew, Matrix<T> f, Matrix<T> z, Matrix<T> work) {
  multiply(crew, work, ASSIGN, z, f);
  multiply(crew, f, ASSIGN, work, z.adjoint());
}

// Whether rounding the elements of `a` could change its determinant by as much as itself. Unlike a
// small eigenvalue, that tells a singular matrix from a graded one, and it finds a defective zero.
//
// Rounding leaves zeros as they are, so that misses a matrix which its zeros make singular. Such a
// matrix times its supposed inverse is a projection, whose diagonal falls short by 1 or more.
template <typename T, typename R>
OUTLINE bool is_singular(Crew& crew, const ComplexForm<T>& form, const Planes<R>& a, R largest,
                         Matrix<T> inverse, Matrix<T> work, i64& cell) {
  const int n = work.rows;
  const R scale = gentle_scale(largest);
  copy(crew, inverse, Matrix<T>{});
  divide_linear<T, R>(crew, inverse, form.t, {1, 0}, {0, scale});
  transform_back(crew, inverse, form.z, work);
  crew.items(n, [&](int j) {
    R squares = 0;
    T shortfall = {1};
#pragma unroll 1
    for (int i = 0; i < n; ++i) {
      const T term = a.get(i, j) * scale * inverse(j, i);
      squares += squared(term), shortfall = shortfall - term;
    }
    work(j) = {squares, M::sqrt(squared(shortfall))};
  });
  crew.items(1, [&](int) {
#pragma unroll 1
    for (int j = 1; j < n; ++j) work(0) = work(0) + work(j);
    work(0).re = rounding_level(n, M::sqrt(work(0).re));
  });
  return !(2 * largest_of(crew, cell, work.from(0, 0, 1, 1)) < 1);
}

// Inverse scaling and squaring (Higham, 2001). Roots bring t within 1/4 of the identity, where the
// Padé approximant of degree 7 is exact in double precision. That is Gauss's rule for the integral
// of (t - 1) / (1 + x (t - 1)) from 0 to 1. It overwrites t, and gives NaN if the roots run out.
template <typename T>
OUTLINE void take_logarithm(Crew& crew, const ComplexForm<T>& form, Matrix<T> result,
                            Matrix<T> work, i64& cell) {
  using R = Real<T>;
  static const R NODES[] = {0, 0.4058451513773972, 0.7415311855993945, 0.9491079123427585};
  static const R WEIGHTS[] = {0.4179591836734694, 0.3818300505051189, 0.2797053914892767,
                              0.1294849661688697};
  const Matrix<T> t = form.t;
  const int n = t.rows;
  int taken = 0;
  const auto is_far = [&] {
    R norm = 0;
    for_range(0, n, [&](int i) {
      R sum = 0;
#pragma unroll 4
      for (int j = i; j < n; ++j) sum += M::fabs(t(i, j).re - (i == j)) + M::fabs(t(i, j).im);
      norm = M::maximum(norm, sum);
    });
    return across_block<Largest>(norm) > R(0.25) && taken <= Format<R>::BIAS;
  };
  repeat(crew, cell, is_far, [&] { take_root(crew, t, 0), ++taken; });

  copy(crew, result, Matrix<T>{});
#pragma unroll 1
  for (int node = -3; node <= 3; ++node) {
    const int index = node < 0 ? -node : node;
    const R x = (1 + (node < 0 ? -NODES[index] : NODES[index])) / 2;
    const R weight = WEIGHTS[index] / 2 * two_to<R>(taken);
    divide_linear<T, R>(crew, work, t, {-1, 1}, {1 - x, x});
    crew.elements(n, n, [&](int i, int j) {
      if (i < j) result(i, j) = result(i, j) + work(i, j) * weight;
    });
  }
  // Subtracting 1 from a root cancelled, so the diagonal is found on its own.
  crew.items(n, [&](int k) {
    const T value = form.values(k);
    result(k, k) = {M::log(M::abs(value)), M::atan2(value.im == 0 ? 0 : value.im, value.re)};
  });
}

// Whether rounding may have put two eigenvalues on either side of the negative axis, as it does
// with a defective one. Some element of the logarithm within their cluster, which is about their
// condition number, is then vast and means nothing. A half turn has such a pair too, but no such
// element. It takes two cells.
template <typename T, typename R>
OUTLINE bool is_split_by_cut(Crew& crew, const ComplexForm<T>& form, Matrix<T> logarithm, R largest,
                             i64* cells) {
  const int n = logarithm.rows;
  const auto are_left = [&](int i, int j) {
    return i < j && form.values(i).re < 0 && form.values(j).re < 0;
  };
  const R condition = crew.largest(
      cells[0], n, n, [&](int i, int j) { return are_left(i, j) ? extent(logarithm(i, j)) : 0; });
  const R vast = 1 / M::sqrt(M::sqrt(Format<R>::EPSILON));
  const R reach = condition > vast ? condition * rounding_level(n, largest) : 0;
  return crew.largest(cells[1], n, n, [&](int i, int j) {
    const T one = form.values(i), other = form.values(j);
    const bool is_across = are_left(i, j) && (one.im < 0) != (other.im < 0);
    return is_across && extent(one - other) < smaller(reach, -one.re);
  });
}
