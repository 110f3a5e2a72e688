// Sharing out work among the threads of a block, whose size is any power of two from 32 up.
#pragma once

#include "collectives.cuh"
#include "scalars.cuh"

constexpr int MOST_THREADS = 512;

// Calls `visit(i, j)` for each element. Neighbouring threads run down a column.
template <typename Visit>
INLINE void for_elements(int rows, int columns, Visit visit) {
  const int shift = ceil_log2(smaller<int>(rows, blockDim.x));
#pragma unroll 1
  for (int j = threadIdx.x >> shift; j < columns; j += blockDim.x >> shift) {
#pragma unroll 1
    for (int i = threadIdx.x & ((1 << shift) - 1); i < rows; i += 1 << shift) visit(i, j);
  }
}

template <typename Visit>
INLINE void for_range(int begin, int end, Visit visit) {
#pragma unroll 1
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) visit(i);
}

// Neighbouring lanes that share one long sum.
struct Team {
  int lane, lanes;
  u32 mask;

  template <typename T>
  INLINE T other(T value, int flipped) const {
    return by_words(value, [&](u32 word) { return __shfl_xor_sync(mask, word, flipped); });
  }

  template <typename T>
  INLINE T sum(T value) const {
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) value = value + other(value, step);
    return value;
  }
};

// Calls `visit(item, team)` for each item. The fewer the items and the longer, the larger a team.
template <typename Visit>
INLINE void for_teams(int items, int length, Visit visit) {
  const int spare = ceil_log2(blockDim.x) - ceil_log2(items);
  const int shift = larger(0, smaller(smaller(spare, ceil_log2(length) - 3), 5));
  const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
  const Team team = {lane, lanes, ALL_LANES >> (WARP - lanes) << (lane_id() - lane)};
#pragma unroll 1
  for (int item = threadIdx.x >> shift; item < items; item += blockDim.x >> shift) {
    visit(item, team);
  }
}

// Every thread gets the block's total. It is a barrier too.
template <typename Op, typename T>
OUTLINE T across_block(T value) {
  __shared__ T shared_totals[MOST_THREADS / WARP];
  value = warp_reduce<Op>(value);
  __syncthreads();
  if (blockDim.x == WARP) return value;
  if (lane_id() == 0) shared_totals[warp_id()] = value;
  __syncthreads();
  value = shared_totals[0];
  for (u32 warp = 1; warp < blockDim.x / WARP; ++warp) {
    value = Op::combine(value, shared_totals[warp]);
  }
  return value;
}
