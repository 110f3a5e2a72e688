// a = q r. A lane holds a column, so no sum crosses lanes. At each step one lane puts its reflector
// in shared memory, which broadcasts it. Each lane then takes a column of the identity through them
// all.
#include "group.cuh"
#include "reflector.cuh"

// Reflector k has its tau where its leading 1 would be.
template <typename T, int N>
INLINE void reflect(const Line<T, N> v, int k, Line<T, N>& column) {
  T weight = column[k];
#pragma unroll
  for (int i = k + 1; i < N; ++i) weight += v[i] * column[i];
  weight *= v[k];
  column[k] -= weight;
#pragma unroll
  for (int i = k + 1; i < N; ++i) column[i] -= v[i] * weight;
}

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    qr_registers(Span<RANK> span, Batch<T, RANK> as, Batch<T, RANK> qs, Batch<T, RANK> rs) {
  const Group<N, RANK> group(span);
  const int j = group.lane, steps = smaller(as.first.rows, as.first.columns);
  Line<T, N>* shared_reflectors = group.template lines<T>(N);
  auto column = group.load_row(as[group.at].transposed(), j);
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (k >= steps) break;
    if (j == k) {
      T largest = 0, tail = 0;
#pragma unroll
      for (int i = k; i < N; ++i) largest = larger(largest, M::fabs(column[i]));
      const T scale = unit_scale(largest);
#pragma unroll
      for (int i = k + 1; i < N; ++i) tail += squared(column[i] * scale);
      const Reflector<T> reflector(column[k], tail, scale);
      shared_reflectors[k][k] = reflector.tau;
      column[k] = reflector.beta;
#pragma unroll
      for (int i = k + 1; i < N; ++i) {
        shared_reflectors[k][i] = reflector.direction(column[i]);
        column[i] = 0;
      }
    }
    __syncwarp();
    if (j > k) reflect(shared_reflectors[k], k, column);
  }
  group.store_row(rs[group.at].transposed(), j, column);
  if (!qs.first.columns) return;
#pragma unroll
  for (int i = 0; i < N; ++i) column[i] = i == j;
#pragma unroll
  for (int k = N - 1; k >= 0; --k) {
    if (k < steps) reflect(shared_reflectors[k], k, column);
  }
  group.store_row(qs[group.at].transposed(), j, column);
}
