// a = l l^H, from the lower triangle of a. One block factors a diagonal tile, and the crew solves
// for the panel below it and takes that panel's product out of the rest.
#include "blas.cuh"
#include "failures.cuh"

// A thread makes a row. Returns the first pivot that is not positive, or -1.
template <typename T>
INLINE int factor_tile(Matrix<T> l) {
  const int i = threadIdx.x;
  if (i >= WARP) return -1;
  for (int k = 0; k < l.rows; ++k) {
    const bool has_work = i >= k && i < l.rows;
    const T left = has_work ? l(i, k) - row_times_column(l, i, l.adjoint(), k, k) : T{};
    const Real<T> pivot = shuffle(real_part(left), k), root = M::sqrt(pivot);
    if (!(pivot > 0)) return k;
    if (has_work) l(i, k) = i == k ? convert<T>(root) : over(left, root);
    __syncwarp();
  }
  return -1;
}

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    cholesky(Site<RANK> site, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> ls,
             Piece work) {
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto l = crew.memory(work, ls[at]);
  copy(crew, l, as[at], LOWER);
  for (int k = 0; k < l.rows; k += PANEL) {
    const auto tile = l.from(k, k, PANEL, PANEL);
    crew.one_block([&] {
      const int failed = factor_tile(tile);
      if (failed >= 0 && threadIdx.x == 0) report(at, k + failed);
    });
    const int next = k + PANEL;
    if (next >= l.rows) break;
    const auto below = l.from(next, k, l.rows, PANEL);
    substitute(crew, tile.conjugated(), below.transposed(), STORED);
    multiply(crew, l.from(next, next), SUBTRACT, below, below.adjoint(), LOWER);
  }
  copy(crew, ls[at], l, LOWER);
}
