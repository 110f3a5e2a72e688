// The Schur form of a matrix, or the generalised Schur form of a pair. A call has only those of the
// results that it wants.
#include "balancing.cuh"
#include "hessenberg.cuh"
#include "windows.cuh"

struct SchurPieces {
  Piece a, b, q, z, lines, marks, cells;
  WindowPieces windows;
};

// Makes b's diagonal real and not negative, by a phase for each column, and undoes the scaling.
template <typename T>
OUTLINE void store(Crew& crew, Matrix<T> to, Matrix<T> from, Matrix<T> b, Real<T> scale) {
  crew.elements(to.rows, to.columns, [&](int i, int j) {
    T element = from(i, j);
    if (b.rows && b(j, j) != T{}) {
      const T pivot = b(j, j) * unit_scale(extent(b(j, j)));
      element = element * over(M::conjugate(pivot), M::sqrt(squared(pivot)));
      if (i == j && from.data == b.data) element = convert<T>(real_part(element));
    }
    to.set(i, j, element * scale);
  });
}

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    schur(Site<RANK> site, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> bs,
          Batch<T, RANK> a_forms, Batch<T, RANK> b_forms, Batch<T, RANK> qs, Batch<T, RANK> zs,
          Batch<Complex<Real<T>>, RANK> eigenvalues, Batch<i64, RANK> counts, u32 scales,
          Choice choice, SchurPieces pieces) {
  using R = Real<T>;
  Crew crew(site);
  const auto at = site.span[crew.number];
  Pencil<T> p = {crew.memory<T>(pieces.a), crew.memory<T>(pieces.b), crew.memory<T>(pieces.q),
                 crew.memory<T>(pieces.z)};
  const auto marks = crew.memory<int>(pieces.marks);
  const auto cells = crew.memory<i64>(pieces.cells);
  const int n = p.a.rows;
  // What follows a failure ends, and the host discards it.
  const auto fail = [&](int cause) {
    if (threadIdx.x == 0) report(at, cause);
  };

  if (p.is_pair()) {
    copy(crew, p.a, as[at]);
    copy(crew, p.b, bs[at]);
    make_identity(crew, p.q);
    make_identity(crew, p.z);
  } else {
    crew.one_block([&] { balance(p, as[at], marks, scales); });
  }
  const R of_a = largest_of(crew, cells(0), p.a);
  const R of_b = p.is_pair() ? largest_of(crew, cells(1), p.b) : 0;
  if (!is_finite(of_a) || !is_finite(of_b)) return crew.one_block([&] { fail(NOT_FINITE); });
  // A pair's shifts are quotients, which stay in range only if both matrices are near 1.
  const R a_scale = p.is_pair() ? unit_scale(of_a) : gentle_scale(of_a), b_scale = unit_scale(of_b);
  copy(crew, p.a, p.a, WHOLE, a_scale);
  copy(crew, p.b, p.b, WHOLE, b_scale);
  p.largest = of_a * a_scale, p.least_pivot = rounding_level(n, of_b * b_scale);

  reduce_to_hessenberg(crew, p, crew.memory<T>(pieces.lines));
  Windows<T> windows(crew, p, pieces.windows);
  if (crew.in_shared) {
    if (!iterate(p)) return fail(NOT_CONVERGED);
  } else {
    windows.converge(cells(2), [&] { fail(NOT_CONVERGED); });
  }

  if (choice != NONE) {
    const auto count = counts[at];
    crew.one_block([&] {
      R diagonal = p.largest;
      for_range(0, n, [&](int k) { diagonal = larger(diagonal, extent(p.a(k, k))); });
      const R zero = rounding_level(n, across_block<Largest>(diagonal));
      int chosen = 0;
      for_range(0, n, [&](int k) {
        chosen += marks(k) = is_chosen(choice, eigenvalue_at(p.a, k), a_scale, 2 * zero);
      });
      chosen = across_block<Sum>(chosen);
      if (threadIdx.x == 0 && count.data) count.set(0, 0, chosen);
    });
    if (crew.in_shared) {
      if (!move_chosen_up(p, marks.data)) return fail(NOT_SEPARATED);
    } else {
      windows.reorder(cells(3), marks.data, [&] { fail(NOT_SEPARATED); });
    }
  }

  store(crew, a_forms[at], p.a, p.b, 1 / a_scale);
  store(crew, b_forms[at], p.b, p.b, 1 / b_scale);
  store(crew, zs[at], p.z, p.b, 1);
  copy(crew, qs[at], p.q);
  const auto values = eigenvalues[at];
  crew.items(values.rows, [&](int k) { values.set(k, 0, eigenvalue_at(p.a, k) * (1 / a_scale)); });
}
