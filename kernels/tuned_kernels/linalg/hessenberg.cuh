// Making a zero below its first subdiagonal, and b triangular. `lines` is two columns of work.
#pragma once

#include "householder.cuh"
#include "pencil.cuh"

// Clears `column` below its head. `lines` gets the reflector as it applies to columns, and then as
// it applies to rows, each with its tau in the place of its first element.
template <typename T>
OUTLINE void make_reflector(Crew& crew, Matrix<T> column, Matrix<T> lines) {
  crew.one_block([&] {
    const T head = column(0);
    Real<T> largest = 0, tail = 0;
    for_range(0, column.rows, [&](int i) { largest = M::maximum(largest, extent(column(i))); });
    const Real<T> scale = unit_scale(across_block<Largest>(largest));
    for_range(1, column.rows, [&](int i) { tail += squared(column(i) * scale); });
    const Reflector<T> reflector(head, across_block<Sum>(tail), scale);
    for_range(0, column.rows, [&](int i) {
      const T element = i ? reflector.direction(column(i)) : M::conjugate(reflector.tau);
      lines(i, 0) = element, lines(i, 1) = M::conjugate(element);
      column(i) = i ? T{} : reflector.beta;
    });
  });
}

// Reflects the columns of two matrices.
template <typename T>
OUTLINE void reflect_columns(Crew& crew, Matrix<T> v, Matrix<T> first, Matrix<T> second) {
  const int width = crew.in_shared ? 1 << 20 : blockDim.x / WARP;
  const int of_first = ceil_div(first.columns, width);
  crew.phase(of_first + ceil_div(second.columns, width), [&](int task) {
    const bool is_first = task < of_first;
    const Matrix<T> whole = is_first ? first : second;
    const int left = (is_first ? task : task - of_first) * width;
    if (v(0) != T{}) reflect(v, v(0), whole.from(0, left, whole.rows, width));
  });
}

// Rotates elements i and i + 1 of row r, for i from `last` down to `first`.
template <typename T>
OUTLINE void rotate_along(Matrix<T> m, int r, Matrix<T> rotations, int first, int last) {
  constexpr int AT_ONCE = 4;
  if (last < first) return;
  T carried = m(r, last + 1);
#pragma unroll 1
  for (int top = last; top >= first; top -= AT_ONCE) {
    const auto at = [&](int e) { return larger(top - e, first); };
    auto elements = unrolled<AT_ONCE>([&](int e) { return m(r, at(e)); });
    const auto each = unrolled<AT_ONCE>(
        [&](int e) { return Givens<T>{rotations.get(at(e), 0), rotations.get(at(e), 1)}; });
#pragma unroll
    for (int e = 0; e < AT_ONCE; ++e) {
      if (top - e < first) break;
      each[e].apply(elements[e], carried);
      m(r, top - e + 1) = carried;
      carried = elements[e];
    }
  }
  m(r, first) = carried;
}

// Clears column k of a by rotations of rows, and restores b's triangle by rotations of columns
// (Moler and Stewart, 1973). A thread takes a line through a whole series of rotations.
template <typename T>
OUTLINE void reduce_pair_column(Crew& crew, const Pencil<T>& p, int k, Matrix<T> lines) {
  const Matrix<T> a = p.a, b = p.b;
  const int n = a.rows;
  crew.items(1, [&](int) {
    T carried = a(n - 1, k);
    for (int i = n - 2; i > k; --i) {
      T element = a(i, k);
      const auto rotation = Givens<T>::onto_first(element, carried);
      lines(i, 0) = rotation.c, lines(i, 1) = rotation.s;
      a(i + 1, k) = T{}, carried = element;
    }
    a(k + 1, k) = carried;
  });
  crew.items(3 * n, [&](int item) {
    const int line = item % n;
    if (item >= 2 * n) return rotate_along(p.q, line, lines.conjugated(), k + 1, n - 2);
    const int last = item < n ? n - 2 : smaller(line, n - 2);
    if (line > k) rotate_along((item < n ? a : b).transposed(), line, lines, k + 1, last);
  });
  crew.one_block([&] {
    for (int i = n - 2; i > k; --i) {
      T diagonal = b(i + 1, i + 1);
      const auto rotation = Givens<T>::onto_second(b(i + 1, i), diagonal);
      __syncthreads();
      for_range(0, i + 1, [&](int row) { rotation.apply(b(row, i), b(row, i + 1)); });
      if (threadIdx.x == 0) {
        b(i + 1, i) = T{}, b(i + 1, i + 1) = diagonal;
        lines(i, 0) = rotation.c, lines(i, 1) = rotation.s;
      }
      __syncthreads();
    }
  });
  crew.items(2 * n,
             [&](int item) { rotate_along(item < n ? a : p.z, item % n, lines, k + 1, n - 2); });
}

template <typename T>
OUTLINE void reduce_to_hessenberg(Crew& crew, const Pencil<T>& p, Matrix<T> lines) {
  const int n = p.a.rows;
  const auto rows_of = [](const Matrix<T>& m, int k) { return m.from(0, k).transposed(); };
  for (int k = 0; k + 1 < p.b.rows; ++k) {
    make_reflector(crew, p.b.from(k, k), lines);
    reflect_columns(crew, lines, p.b.from(k, k + 1), p.a.from(k, 0));
    reflect_columns(crew, lines.from(0, 1), rows_of(p.q, k), Matrix<T>{});
  }
  for (int k = 0; k + 2 < n; ++k) {
    if (p.is_pair()) {
      reduce_pair_column(crew, p, k, lines);
      continue;
    }
    make_reflector(crew, p.a.from(k + 1, k), lines);
    reflect_columns(crew, lines, p.a.from(k + 1, k + 1), Matrix<T>{});
    reflect_columns(crew, lines.from(0, 1), rows_of(p.a, k + 1), rows_of(p.z, k + 1));
  }
}
