// The eigenvalues of a 2 × 2 matrix, such as a block on the diagonal of a real Schur form.
#pragma once

#include "matrix.cuh"

template <typename T>
INLINE Complex<Real<T>> as_complex(T x) {
  return {real_part(x), imaginary_part(x)};
}

// The root of a negative number is positive imaginary, whichever sign its zero part has.
template <typename R>
OUTLINE Complex<R> principal_root(Complex<R> x) {
  if (x == Complex<R>{}) return {};
  const int half = exponent_of(extent(x)) / 2;
  x = x * two_to<R>(-2 * half);
  const R major = M::sqrt((M::sqrt(squared(x)) + M::fabs(x.re)) / 2), minor = x.im / (2 * major);
  const Complex<R> root = {x.re < 0 ? M::fabs(minor) : major,
                           x.re >= 0 ? minor : (x.im < 0 ? -major : major)};
  return root * two_to<R>(half);
}

template <typename T>
struct TwoByTwo {
  T a, b, c, d;  // Row by row.
};

template <typename T>
INLINE TwoByTwo<T> block_at(const Matrix<T>& matrix, int k) {
  return {matrix(k, k), matrix(k, k + 1), matrix(k + 1, k), matrix(k + 1, k + 1)};
}

// `second` is the nearer to d. In a conjugate pair, `first` has the positive imaginary part.
// The eigenvector of `first` is (offset, c), where offset = first - d.
template <typename R>
struct Eigenvalues {
  Complex<R> first, second, offset;
};

template <typename T>
OUTLINE Eigenvalues<Real<T>> eigenvalues_of(TwoByTwo<T> m) {
  using R = Real<T>;
  const T half_gap = m.a * R(0.5) - m.d * R(0.5);
  const bool is_b_less = extent(m.b) < extent(m.c);
  const T less = is_b_less ? m.b : m.c, more = is_b_less ? m.c : m.b;
  const R size = larger(extent(half_gap), M::sqrt(extent(less)) * M::sqrt(extent(more)));
  const R scale = unit_scale(size), unscale = two_to<R>(exponent_of(size));
  // The order of the factors keeps each step from overflowing, and from being subnormal.
  const T product = extent(more) < 1 ? less * scale * (more * scale) : less * scale * more * scale;
  const T gap = half_gap * scale;
  const T discriminant = gap * gap + product;
  T root;
  if constexpr (is_complex<T>) {
    root = principal_root(discriminant);
  } else {
    root = M::sqrt(M::fabs(discriminant));
    if (discriminant < 0) {
      const R mean = m.d + half_gap, imaginary = root * unscale;
      return {{mean, imaginary}, {mean, -imaginary}, {half_gap, imaginary}};
    }
  }
  // One eigenvalue comes from the sum that does not cancel, and the other from their product.
  const T offset = real_part(M::conjugate(gap) * root) < 0 ? gap - root : gap + root;
  const T other = offset == T{} ? T{} : M::divide(product, offset);
  return {as_complex(m.d + offset * unscale), as_complex(m.d - other * unscale),
          as_complex(offset * unscale)};
}

// Eigenvalue k of a Schur form.
template <typename T>
INLINE Complex<Real<T>> eigenvalue_at(const Matrix<T>& t, int k) {
  if constexpr (!is_complex<T>) {
    const bool is_first = k + 1 < t.rows && t(k + 1, k) != 0, is_second = k > 0 && t(k, k - 1) != 0;
    if (is_first || is_second) {
      const auto pair = eigenvalues_of(block_at(t, k - is_second));
      return is_second ? pair.second : pair.first;
    }
  }
  return as_complex(t(k, k));
}
