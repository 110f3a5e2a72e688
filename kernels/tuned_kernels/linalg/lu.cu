// p a = l u with partial pivoting, and whichever of these the call has room for: the factors, the
// determinant, the solution of a x = b, or with no b the inverse. With no a, the factors are given.
//
// One block factors a panel. The crew then swaps the rows on either side of it, solves for the
// panel's rows of u, and takes the product of the two out of the rest.
#include "blas.cuh"
#include "failures.cuh"
#include "pivoting.cuh"

template <typename T>
INLINE void swap_rows(const Matrix<T>& a, int first, int second, int column) {
  const T upper = a(first, column), lower = a(second, column);
  a(first, column) = lower;
  a(second, column) = upper;
}

// Crout's order reads the finished columns and writes only the new one, so that a tall panel's
// reads are all in flight together. The panel starts at row `top`, and pivots count from 1.
template <typename T>
INLINE void factor_panel(Matrix<T> panel, Matrix<int> pivots, int top, bool may_swap) {
  for (int k = 0; k < panel.columns; ++k) {
    auto best = Candidate<T>::none();
    for_range(k, panel.rows, [&](int i) {
      const T left = panel(i, k) = panel(i, k) - row_times_column(panel, i, panel, k, k);
      if (may_swap || i == k) best = best.combine(best, best.at(i, left));
    });
    const int chosen = across_block<Candidate<T>>(best).row;
    for_range(0, panel.columns, [&](int j) { swap_rows(panel, k, chosen, j); });
    if (threadIdx.x == 0) pivots(top + k) = top + chosen + 1;
    __syncthreads();
    const T pivot = panel(k, k);
    for_range(k + 1, panel.columns,
              [&](int j) { panel(k, j) = panel(k, j) - row_times_column(panel, k, panel, j, k); });
    for_range(k + 1, pivot == T{} ? 0 : panel.rows,
              [&](int i) { panel(i, k) = M::divide(panel(i, k), pivot); });
    __syncthreads();
  }
}

template <typename T>
OUTLINE void factor_lu(Crew& crew, Matrix<T> lu, Matrix<int> pivots, bool may_swap) {
  for (int k = 0; k < pivots.rows; k += PANEL) {
    const int width = smaller(PANEL, pivots.rows - k), next = k + width;
    const auto panel = lu.from(k, k, lu.rows, width), right = lu.from(k, next, width);
    crew.one_block([&] { factor_panel(panel, pivots, k, may_swap); });
    crew.items(lu.columns - width, [&](int j) {
      for (int i = k; i < next; ++i) swap_rows(lu, i, pivots(i) - 1, j < k ? j : j + width);
    });
    substitute(crew, panel, right, UNIT);
    multiply(crew, lu.from(next, next), SUBTRACT, panel.from(width, 0), right);
  }
}

// The row of a that the swaps have brought to row i.
INLINE int source_row(const Matrix<int>& pivots, int i) {
  for (int k = pivots.rows - 1; k >= 0; --k) {
    const int other = pivots(k) - 1;
    i = i == k ? other : i == other ? k : i;
  }
  return i;
}

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    lu(Site<RANK> site, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> bs,
       Batch<T, RANK> xs, Batch<T, RANK> factors, Batch<int, RANK> swaps,
       Batch<T, RANK> determinants, Batch<Real<T>, RANK> logarithms, u32 may_swap, Piece lu_work,
       Piece pivot_work, Piece x_work, Piece source_work) {
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto lu = crew.memory(lu_work, factors[at]);
  const auto pivots = crew.memory(pivot_work, swaps[at]);
  if (as.first.data) {
    copy(crew, lu, as[at]);
    factor_lu(crew, lu, pivots, may_swap);
    const auto listed = swaps[at];
    crew.items(pivots.rows, [&](int k) {
      if (lu(k, k) == T{}) report(at, k);
      if (listed.data) listed.set(k, 0, pivots(k));
    });
    copy(crew, factors[at], lu);
  }
  crew.items(determinants.first.rows, [&](int) {
    Determinant<T> product;
    for (int k = 0; k < lu.rows; ++k) product.include(lu(k, k), pivots(k) != k + 1);
    product.write(determinants[at], logarithms[at]);
  });
  if (!xs.first.data) return;

  const auto b = bs[at], x = crew.memory(x_work, xs[at]);
  const auto sources = crew.memory<int>(source_work);
  crew.items(x.rows, [&](int i) { sources(i) = source_row(pivots, i); });
  crew.elements(x.rows, x.columns, [&](int i, int j) {
    x(i, j) = b.data ? b.get(sources(i), j) : convert<T>(sources(i) == j);
  });
  solve_lower(crew, lu, x, UNIT);
  solve_upper(crew, lu, x);
  copy(crew, xs[at], x);
}
