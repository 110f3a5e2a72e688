// Solves l x = b for a lower triangle. An upper one arrives reversed, and x l = b transposed.
#include "blas.cuh"
#include "failures.cuh"

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    triangular(Site<RANK> site, Report<RANK> report, Batch<T, RANK> ls, Batch<T, RANK> bs,
               Batch<T, RANK> xs, u32 is_unit, Piece work) {
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto l = ls[at], x = crew.memory(work, xs[at]);
  crew.items(is_unit ? 0 : l.rows, [&](int i) {
    if (l(i, i) == T{}) report(at, i);
  });
  copy(crew, x, bs[at]);
  solve_lower(crew, l, x, is_unit ? UNIT : STORED);
  copy(crew, xs[at], x);
}
