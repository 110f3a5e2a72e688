// The exponential of a small matrix, by Horner's rule. A lane holds a row of the sum. The other
// factor of each product lies in shared memory, which broadcasts its rows.
#include "group.cuh"
#include "taylor.cuh"

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    exponential_registers(Span<RANK> span, Batch<T, RANK> as, Batch<T, RANK> results) {
  const Group<N, RANK> group(span);
  const int n = as.first.rows, i = group.lane;
  Line<T, N>* shared_rows = group.template lines<T>(N);
  auto sum = group.load_row(as[group.at], i);
  double norm = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) norm += M::fabs(sum[j]);
  const Taylor<T> taylor(warp_reduce<Largest, N>(norm));
#pragma unroll
  for (int j = 0; j < N; ++j) shared_rows[i][j] = taylor.scaled(sum[j]), sum[j] = i == j;

  // While `term` is positive, sum = 1 + sum x / term. From then on the sum is squared.
  const int last = 1 - warp_reduce<Largest>(taylor.squarings);
#pragma unroll 1
  for (int term = taylor.DEGREE; term >= last; --term) {
    __syncwarp();
    if (term <= 0) {
      shared_rows[i] = sum;
      __syncwarp();
    }
    if (-term >= taylor.squarings) continue;
    Line<T, N> product = {};
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k >= n) break;
      const Line<T, N> row = shared_rows[k];
#pragma unroll
      for (int j = 0; j < N; ++j) product[j] += sum[k] * row[j];
    }
    const T share = T(1) / larger(term, 1);
#pragma unroll
    for (int j = 0; j < N; ++j) sum[j] = product[j] * share + (term > 0 && i == j);
  }
  group.store_row(results[group.at], i, sum);
}
