// QR by reflectors, where a lane holds a column and so no sum crosses lanes. At each step one lane
// puts its reflector in shared memory, which broadcasts it.
#pragma once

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

// Turns column j of a into that of r.
template <typename T, int N>
INLINE void reduce_columns(Line<T, N>& column, int j, int steps, Line<T, N>* shared_reflectors) {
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
}

// Column j of q, times `sign`.
template <typename T, int N>
INLINE Line<T, N> column_of_q(int j, int steps, const Line<T, N>* shared_reflectors, T sign = 1) {
  Line<T, N> column;
#pragma unroll
  for (int i = 0; i < N; ++i) column[i] = i == j ? sign : 0;
#pragma unroll
  for (int k = N - 1; k >= 0; --k) {
    if (k < steps) reflect(shared_reflectors[k], k, column);
  }
  return column;
}
