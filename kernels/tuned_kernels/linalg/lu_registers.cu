// What `lu.cu` computes, for small matrices. A lane holds a row, and keeps it: a swap changes only
// the number of its place. Each pivot's lane writes its row to shared memory, which broadcasts it
// and so collects the factors in order. A lane then solves for a column of x.
#include "failures.cuh"
#include "group.cuh"
#include "pivoting.cuh"

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    lu_registers(Span<RANK> span, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> bs,
                 Batch<T, RANK> xs, Batch<T, RANK> factors, Batch<int, RANK> swaps,
                 Batch<T, RANK> determinants, Batch<T, RANK> logarithms, u32 may_swap) {
  const Group<N, RANK> group(span);
  const int lane = group.lane, rows = as.first.rows, n = smaller(rows, as.first.columns);
  Line<T, N>* shared_rows = group.template lines<T>(N + 1);
  auto& shared_sources = *reinterpret_cast<Line<int, N>*>(shared_rows + N);
  auto row = group.load_row(as[group.at], lane);
  int place = lane, swapped_with = lane;  // The second is for step number `lane`.
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k >= n) break;
    const bool may_lead = may_swap ? place >= k && place < rows : place == k;
    const auto size = may_lead ? bits_of(row[k]) : -1;
    const bool is_largest = size == warp_reduce<Largest, N>(size);
    const int chosen = warp_reduce<Smallest, N>(is_largest ? place : N);
    if (lane == k) swapped_with = chosen;
    place = place == chosen ? k : place == k ? chosen : place;
    if (place == k) shared_rows[k] = row;
    __syncwarp();
    const Line<T, N> leader = shared_rows[k];
    if (place > k) {
      if (leader[k] != 0) row[k] = quotient(row[k], leader[k]);
#pragma unroll
      for (int j = k + 1; j < N; ++j) row[j] -= row[k] * leader[j];
    }
  }
  if (lane < n && shared_rows[lane][lane] == 0) report(group.at, lane);

  if (factors.first.data) {
    group.store_row(factors[group.at], place, row);
    if (group.is_live && lane < n) swaps[group.at].set(lane, 0, swapped_with + 1);
  } else if (determinants.first.data) {
    shared_sources[lane] = swapped_with;
    __syncwarp();
    if (lane || !group.is_live) return;
    Determinant<T> product;
    for (int k = 0; k < n; ++k) product.include(shared_rows[k][k], shared_sources[k] != k);
    product.write(determinants[group.at], logarithms[group.at]);
  } else {
    shared_sources[place] = lane;
    __syncwarp();
    const auto b = bs[group.at];
    for (int j = lane; j < xs.first.columns; j += N) {
      const Line<int, N> sources = shared_sources;
      Line<T, N> x;
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = sources[i] == j && i < n;
      if (b.data) {
#pragma unroll
        for (int i = 0; i < N; ++i) x[i] = i < n ? b.get(sources[i], j) : 0;
      }
      substitute_down(shared_rows, n, true, x);
      substitute_up(shared_rows, n, x);
      group.store_row(xs[group.at].transposed(), j, x);
    }
  }
}
