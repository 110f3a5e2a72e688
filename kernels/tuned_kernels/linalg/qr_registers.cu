// a = q r for small matrices. A lane makes a column of r, and then one of q.
#include "householder_registers.cuh"

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    qr_registers(Span<RANK> span, Batch<T, RANK> as, Batch<T, RANK> qs, Batch<T, RANK> rs) {
  const Group<N, RANK> group(span);
  const int j = group.lane, steps = smaller(as.first.rows, as.first.columns);
  Line<T, N>* shared_reflectors = group.template lines<T>(N);
  auto column = group.load_row(as[group.at].transposed(), j);
  reduce_columns(column, j, steps, shared_reflectors);
  group.store_row(rs[group.at].transposed(), j, column);
  if (!qs.first.columns) return;
  group.store_row(qs[group.at].transposed(), j, column_of_q(j, steps, shared_reflectors));
}
