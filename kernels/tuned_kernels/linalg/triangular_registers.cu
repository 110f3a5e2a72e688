// Solves l x = b for a lower triangle, which lies in shared memory. A lane solves for a column of
// x.
#include "failures.cuh"
#include "group.cuh"

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    triangular_registers(Span<RANK> span, Report<RANK> report, Batch<T, RANK> ls, Batch<T, RANK> bs,
                         Batch<T, RANK> xs, u32 is_unit) {
  const Group<N, RANK> group(span);
  const int n = ls.first.rows, i = group.lane;
  Line<T, N>* shared_rows = group.template lines<T>(N);
  shared_rows[i] = group.load_row(ls[group.at], i);
  __syncwarp();
  if (!is_unit && i < n && shared_rows[i][i] == 0) report(group.at, i);
  for (int j = group.lane; j < xs.first.columns; j += N) {
    auto x = group.load_row(bs[group.at].transposed(), j);
    substitute_down(shared_rows, n, is_unit, x);
    group.store_row(xs[group.at].transposed(), j, x);
  }
}
