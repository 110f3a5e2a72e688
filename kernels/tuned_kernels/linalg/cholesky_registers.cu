// a = l l^T. A lane holds a row, and each step shuffles the new column out to the others. Rows are
// read 16 bytes at a time and the column-major result is written coalesced, so memory sets the
// pace.
#include "failures.cuh"
#include "group.cuh"

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    cholesky_registers(Span<RANK> span, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> ls) {
  const Group<N, RANK> group(span);
  const int n = as.first.rows, i = group.lane;
  auto row = group.load_row(as[group.at], i);
  int failed = N;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k >= n) break;
    const T pivot = group.from_lane(row[k], k), root = M::sqrt(pivot);
    if (!(pivot > 0)) failed = smaller(failed, k);
    const T below = quotient(i > k ? row[k] : 0, root);
    row[k] = i > k ? below : i == k ? root : 0;
#pragma unroll
    for (int j = k + 1; j < N; ++j) row[j] -= below * group.from_lane(below, j);
  }
  group.store_row(ls[group.at], i, row);
  if (failed < N && i == 0) report(group.at, failed);
}
