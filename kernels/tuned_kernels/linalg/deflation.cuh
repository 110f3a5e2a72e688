// Splitting eigenvalues off the active block.
#pragma once

#include "pencil.cuh"

// After PATIENCE sweeps that deflate nothing, an iteration gives up relative accuracy, and after
// MOST_STALLED it fails. Two conjugate pairs that rounding cannot tell apart may take hundreds.
constexpr int PATIENCE = 20, MOST_STALLED = 3000;

// Whether element (k, k - 1) may count as zero. For one matrix this is the test of Ahues and
// Tisseur (1997), which keeps the small eigenvalues of a graded matrix.
template <typename T>
INLINE bool is_negligible(const Pencil<T>& p, int k, int stalled) {
  using R = Real<T>;
  constexpr R EPSILON = Format<R>::EPSILON;
  const auto m = block_at(p.a, k - 1);
  const R below = extent(m.c), last = extent(m.d);
  const R tolerated = smaller(stalled / PATIENCE, 8) * EPSILON * p.largest;
  if (below <= larger(underflow_level<R>(), tolerated)) return true;
  if (p.is_rough && !p.is_pair() && below <= M::sqrt(EPSILON) * extent(m.a - m.d)) return true;
  if (below > EPSILON * (extent(m.a) + last)) return false;
  if (p.is_pair() || stalled >= PATIENCE) return true;
  const R above = extent(m.b), gap = extent(m.a - m.d);
  const R off = larger(below, above), on = larger(last, gap), total = off + on;
  return smaller(below, above) * (off / total) <= EPSILON * smaller(last, gap) * (on / total);
}

// The first line of the unreduced block that ends at `high`.
template <typename T>
OUTLINE int split(const Pencil<T>& p, int high, int stalled) {
  const int low =
      largest_key(1, high + 1, [&](int k) { return is_negligible(p, k, stalled) ? k : -1; });
  if (low > 0) clear_element(p.a(low, low - 1));
  return larger(low, 0);
}

// The last line of a block that has a zero on b's diagonal, and so an infinite eigenvalue, or -1.
template <typename T>
OUTLINE int last_infinite(const Pencil<T>& p, int low, int high) {
  if (!p.is_pair()) return -1;
  return largest_key(low, high + 1,
                     [&](int k) { return extent(p.b(k, k)) <= p.least_pivot ? k : -1; });
}

// Moves that zero down from line k, and splits it off at `high` unless the window ends first.
template <typename T>
OUTLINE void push_infinite(const Pencil<T>& p, int k, int low, int high) {
  const auto clear_before = [&](int i, int j) {
    rotate_columns(p, j - 1, givens(p.a(i, j), p.a(i, j - 1)).mirrored());
    clear_element(p.a(i, j - 1));
  };
  clear_element(p.b(k, k));
  for (; k < smaller(high, p.a.rows - 1); ++k) {
    rotate_rows(p, k, givens(p.b(k, k + 1), p.b(k + 1, k + 1)));
    clear_element(p.b(k + 1, k + 1));
    if (k > low) clear_before(k + 1, k);
  }
  if (k == high) clear_before(k, k);
}

template <typename T>
INLINE bool has_conjugate_pair(const Pencil<T>& p, int k) {
  return !is_complex<T> && eigenvalues_of(quotient_at(p, k)).first.im != 0;
}

// Makes the 2 × 2 block of one matrix triangular. A real block with a conjugate pair of eigenvalues
// gets equal elements on its diagonal instead, which is LAPACK's standard form.
template <typename T>
OUTLINE void standardise(const Pencil<T>& p, int k) {
  const auto& a = p.a;
  if constexpr (!is_complex<T>) {
    if (has_conjugate_pair(p, k)) {
      const auto m = block_at(a, k);
      // The rotation is by half of this one's angle.
      const T sum = m.b + m.c;
      const auto twice = givens(M::fabs(sum), sum < 0 ? m.a - m.d : m.d - m.a);
      rotate_both(p, k, givens(1 + twice.c, twice.s));
      by_one_thread([&] { a(k, k) = a(k + 1, k + 1) = (m.a + m.d) / 2; });
      if (has_conjugate_pair(p, k)) return;
    }
  }
  const auto found = eigenvalues_of(block_at(a, k));
  rotate_both(p, k, givens(convert<T>(found.offset), a(k + 1, k)));
  by_one_thread([&] {
    a(k, k) = convert<T>(found.first), a(k + 1, k + 1) = convert<T>(found.second);
    a(k + 1, k) = T{};
  });
}

// Whether the 2 × 2 block of a pair is finished: it has a conjugate pair of eigenvalues, and b has
// been made diagonal there. Otherwise the block takes a step with one shift.
template <typename T>
OUTLINE bool standardise_pair(const Pencil<T>& p, int k) {
  const auto& b = p.b;
  if constexpr (!is_complex<T>) {
    if (has_conjugate_pair(p, k)) {
      // One rotation makes b symmetric, and Jacobi's then makes it diagonal.
      rotate_rows(p, k, givens(b(k, k) + b(k + 1, k + 1), -b(k, k + 1)));
      const T beside = b(k, k + 1) + b(k + 1, k), gap = b(k, k) - b(k + 1, k + 1);
      const auto twice = givens(M::fabs(gap), gap < 0 ? -beside : beside);
      rotate_both(p, k, givens(1 + twice.c, twice.s));
      by_one_thread([&] { b(k, k + 1) = b(k + 1, k) = 0; });
      if (last_infinite(p, k, k + 1) >= 0) return false;
      if (has_conjugate_pair(p, k)) return true;
    }
  }
  const auto m = quotient_at(p, k);
  rotate_rows(p, k, givens(m.a - convert<T>(eigenvalues_of(m).second), m.c));
  rotate_columns(p, k, givens(b(k + 1, k + 1), b(k + 1, k)).mirrored());
  clear_element(b(k + 1, k));
  return false;
}
