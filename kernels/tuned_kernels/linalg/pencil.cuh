// Matrices on their way to a Schur form, and the small steps that one block takes on them.
//
// All of the block's threads take each step, with the same arguments. A step that writes begins
// and ends with a barrier, so between steps any thread may read any element.
#pragma once

#include "givens.cuh"
#include "schur_common.cuh"
#include "two_by_two.cuh"

// The given matrices are q a z^H and q b z^H throughout. For one matrix alone, b and q have no rows
// and z serves on both sides. If only eigenvalues are wanted, z has no rows either.
template <typename T>
struct Pencil {
  Matrix<T> a, b, q, z;
  Real<T> largest;      // Of a's elements, at the start.
  Real<T> least_pivot;  // Up to this size, an element of b's diagonal counts as zero.
  bool is_rough;        // Its eigenvalues serve only as shifts, which need half of their digits.

  INLINE bool is_pair() const { return b.rows; }
};

template <typename Write>
INLINE void by_one_thread(Write write) {
  __syncthreads();
  if (threadIdx.x == 0) write();
  __syncthreads();
}

// The largest `key(i)` from `begin` up to `end`, or -1.
template <typename Key>
INLINE int largest_key(int begin, int end, Key key) {
  int found = -1;
  for_range(begin, end, [&](int i) { found = larger<int>(found, key(i)); });
  return across_block<Largest>(found);
}

// Rotates columns j and j + 1.
template <typename T>
OUTLINE void rotate_lines(Matrix<T> m, int j, Givens<T> rotation) {
  __syncthreads();
  for_range(0, m.rows, [&](int i) { rotation.apply(m(i, j), m(i, j + 1)); });
  __syncthreads();
}

template <typename T>
OUTLINE void rotate_rows(const Pencil<T>& p, int i, Givens<T> rotation) {
  rotate_lines(p.a.transposed(), i, rotation);
  if (!p.is_pair()) return;
  rotate_lines(p.b.transposed(), i, rotation);
  rotate_lines(p.q, i, rotation.conjugated());
}

template <typename T>
OUTLINE void rotate_columns(const Pencil<T>& p, int j, Givens<T> rotation) {
  rotate_lines(p.a, j, rotation);
  if (p.is_pair()) rotate_lines(p.b, j, rotation);
  if (p.z.rows) rotate_lines(p.z, j, rotation);
}

template <typename T>
INLINE void rotate_both(const Pencil<T>& p, int k, Givens<T> rotation) {
  rotate_rows(p, k, rotation);
  rotate_columns(p, k, rotation.conjugated());
}

template <typename T>
OUTLINE void clear_element(T& element) {
  by_one_thread([&] { element = T{}; });
}

// An element of a, divided by the diagonal of b in its column.
template <typename T>
OUTLINE T over_pivot(const Pencil<T>& p, T element, int j) {
  return M::divide(element,
                   extent(p.b(j, j)) > p.least_pivot ? p.b(j, j) : convert<T>(p.least_pivot));
}

// The block of a at (k, k), times the inverse of that of b.
template <typename T>
OUTLINE TwoByTwo<T> quotient_at(const Pencil<T>& p, int k) {
  const auto m = block_at(p.a, k);
  if (!p.is_pair()) return m;
  const T a = over_pivot(p, m.a, k), c = over_pivot(p, m.c, k), beside = p.b(k, k + 1);
  return {a, over_pivot(p, m.b - a * beside, k + 1), c, over_pivot(p, m.d - c * beside, k + 1)};
}
