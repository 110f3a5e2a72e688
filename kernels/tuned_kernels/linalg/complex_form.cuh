// Turning a real Schur form into a complex one, which is triangular.
#pragma once

#include "givens.cuh"
#include "schur_common.cuh"
#include "two_by_two.cuh"

// A matrix as its real and imaginary parts, so that one kernel reads and writes either dtype.
template <typename R>
struct Planes {
  Matrix<R> re, im;

  INLINE bool is_real() const { return !im.data; }
  OUTLINE Complex<R> get(int i, int j) const {
    return {re.get(i, j), is_real() ? 0 : im.get(i, j)};
  }
  OUTLINE void set(int i, int j, Complex<R> value) const {
    re.set(i, j, value.re);
    if (!is_real()) im.set(i, j, value.im);
  }
};

template <typename R, int RANK>
struct PlaneBatch {
  Batch<R, RANK> re, im;

  INLINE Planes<R> operator[](const Position<RANK>& at) const { return {re[at], im[at]}; }
};

// The matrix is z t z^H. `partners` has the other line of a 2 × 2 block, or else the line itself.
template <typename T>
struct ComplexForm {
  Matrix<T> t, z, values;
  Matrix<int> partners;
};

// Whether a 2 × 2 block starts at line k. Beside another, an element of rounding's size is none.
template <typename R>
OUTLINE bool starts_block(const Planes<R>& t, int k) {
  const auto below = [&](int j) {
    return j >= 0 && j + 1 < t.re.rows ? extent(t.get(j + 1, j)) : 0;
  };
  if (below(k) == 0) return false;
  if (below(k - 1) == 0 && below(k + 1) == 0) return true;
  return below(k) > Format<R>::EPSILON * (extent(t.get(k, k)) + extent(t.get(k + 1, k + 1)));
}

// The blocks' rotations share no line. Each makes a line a mix of itself and its partner, and
// `mixes` gets those two factors, so that every element is then found on its own.
template <typename R, typename T = Complex<R>>
OUTLINE void make_complex(Crew& crew, const ComplexForm<T>& form, const Planes<R>& t,
                          const Planes<R>& z, Matrix<T> mixes) {
  const int n = form.t.rows;
  crew.items(n, [&](int k) {
    const int partner = starts_block(t, k) ? k + 1 : k - starts_block(t, k - 1);
    const int top = smaller(k, partner);
    Givens<T> rotation = {{1, 0}, {}};
    T value = t.get(k, k);
    if (partner != k) {
      const TwoByTwo<T> m = {t.get(top, top), t.get(top, top + 1), t.get(top + 1, top),
                             t.get(top + 1, top + 1)};
      const auto found = t.is_real() ? eigenvalues_of(TwoByTwo<R>{m.a.re, m.b.re, m.c.re, m.d.re})
                                     : eigenvalues_of(m);
      rotation = givens(found.offset, m.c), value = found.first;
      if (k > top) rotation = rotation.mirrored(), value = found.second;
    }
    form.partners(k) = partner, form.values(k) = value;
    mixes(k, 0) = rotation.c, mixes(k, 1) = rotation.s;
  });
  crew.elements(n, n, [&](int i, int j) {
    const auto mix_columns = [&](auto element) {
      return M::conjugate(mixes(j, 0)) * element(j) +
             M::conjugate(mixes(j, 1)) * element(form.partners(j));
    };
    // Shifting a block changes nothing off its diagonal, and keeps a small element accurate. Near
    // the negative axis, a root's being real depends on that.
    const auto shifted = [&](int row, int column) {
      return row == column ? t.get(row, row) - t.get(j, j) : t.get(row, column);
    };
    const auto mix_rows = [&](int column) {
      return mixes(i, 0) * shifted(i, column) + mixes(i, 1) * shifted(form.partners(i), column);
    };
    form.t(i, j) = i < j ? mix_columns(mix_rows) : i == j ? form.values(i) : T{};
    form.z(i, j) = mix_columns([&](int column) { return z.get(i, column); });
  });
}
