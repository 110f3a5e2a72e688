// Solves a x = b for a band matrix, by elimination with partial pivoting. Each step depends on the
// last, so one block takes a system, and its threads share the step's window and the columns of b.
#include "crew.cuh"
#include "failures.cuh"
#include "pivoting.cuh"

// Clears column k below the diagonal. Columns of x follow those of the window.
template <typename T>
INLINE bool eliminate(const Matrix<T>& a, const Matrix<T>& x, int k, int below, int right) {
  const auto element = [&](int i, int j) -> T& {
    return j <= right ? a(k + i, k + j) : x(k + i, j - right - 1);
  };
  auto best = Candidate<T>::none();
  for (int i = 0; i <= below; ++i) best = best.combine(best, best.at(i, a(k + i, k)));
  if (best.size == 0) return false;
  if (best.row) {
    __syncthreads();
    for_range(0, right + 1 + x.columns, [&](int j) {
      const T upper = element(0, j);
      element(0, j) = element(best.row, j);
      element(best.row, j) = upper;
    });
    __syncthreads();
  }
  for_elements(below, right + x.columns, [&](int i, int j) {
    T& target = element(i + 1, j + 1);
    target = target - M::divide(a(k + i + 1, k), a(k, k)) * element(0, j + 1);
  });
  __syncthreads();
  return true;
}

// Row `upper + i - j` of a band holds a(i, j). Swaps widen it by `lower` rows at the top.
template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    banded(Site<RANK> site, Report<RANK> report, Batch<T, RANK> bands, Batch<T, RANK> bs,
           Batch<T, RANK> xs, u32 diagonals_below, Piece band_work, Piece x_work) {
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto given = bands[at], band = crew.memory<T>(band_work), x = crew.memory(x_work, xs[at]);
  const int n = x.rows, lower = diagonals_below, reach = given.rows - 1;
  const Matrix<T> a = {band.data + reach, 1, band.across - 1, n, n};
  crew.elements(band.rows, n,
                [&](int i, int j) { band(i, j) = i < lower ? T{} : given.get(i - lower, j); });
  copy(crew, x, bs[at]);
  crew.one_block([&] {
    for (int k = 0; k < n; ++k) {
      if (eliminate(a, x, k, smaller(lower, n - 1 - k), smaller(reach, n - 1 - k))) continue;
      if (threadIdx.x == 0) report(at, k);
      return;
    }
    for (int k = n - 1; k > 0; --k) {
      for_elements(smaller(reach, k), x.columns, [&](int i, int j) {
        x(k - 1 - i, j) = x(k - 1 - i, j) - a(k - 1 - i, k) * M::divide(x(k, j), a(k, k));
      });
      __syncthreads();
    }
  });
  const auto solution = xs[at];
  crew.elements(n, x.columns,
                [&](int i, int j) { solution.set(i, j, M::divide(x(i, j), a(i, i))); });
}
