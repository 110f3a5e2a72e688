// The eigenvalues, from the least up, and the eigenvectors of the Hermitian matrix whose lower
// triangle is given, by two-sided Jacobi.
#include "failures.cuh"
#include "jacobi.cuh"

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    eigh(Site<RANK> site, Report<RANK> report, Batch<T, RANK> as, Batch<Real<T>, RANK> values,
         Batch<T, RANK> vectors, Piece a_work, Piece v_work, Piece key_work, Piece order_work,
         Piece cell, JacobiPieces pieces) {
  using R = Real<T>;
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto given = as[at], sorted_v = vectors[at];
  const auto a = crew.memory(a_work, sorted_v), v = crew.memory<T>(v_work);
  const int n = a.rows;
  const auto fail = [&](Cause cause) { crew.items(1, [&](int) { report(at, cause); }); };

  const R largest = crew.largest(*crew.memory<i64>(cell).data, n, n,
                                 [&](int i, int j) { return extent(given.mirrored(i, j)); });
  if (!is_finite(largest)) return fail(NOT_FINITE);
  const R scale = unit_scale(largest);
  copy(crew, a, given, HERMITIAN, scale);
  if (!jacobi<false>(crew, a, v, pieces)) return fail(NOT_CONVERGED);

  const auto keys = crew.memory<R>(key_work), sorted_keys = values[at];
  const auto order = crew.memory<int>(order_work);
  crew.items(n, [&](int i) { keys(i) = real_part(a(i, i)); });
  find_order(crew, keys, order);
  crew.elements(n, n, [&](int i, int j) {
    sorted_v.set(i, j, v(i, order(j)));
    if (j == 0) sorted_keys.set(i, 0, keys(order(i)) / scale);
  });
}
