// The threads that share a row: a part of a warp, a warp, or several.
#pragma once

#include "entry.cuh"

struct Lanes {
  u32 lane, lanes;
  // Teams past the last row repeat its work, as every thread must reach each barrier.
  bool writes;

  static INLINE Lanes whole_block() { return {threadIdx.x, blockDim.x, true}; }

  INLINE void sync() const {
    if (lanes > WARP) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  // The least of the team's values, for its lane 0. A kernel may call this once.
  template <typename T>
  INLINE T least(T value) const {
    for (u32 step = 1; step < lanes && step < WARP; step *= 2) {
      value = lesser(value, shuffle_xor(value, step));
    }
    if (lanes <= WARP) return value;
    __shared__ T shared_least[WARP];
    if (lane_id() == 0) shared_least[warp_id()] = value;
    __syncthreads();
    for (u32 warp = 1; lane == 0 && warp < lanes / WARP; ++warp) {
      value = lesser(value, shared_least[warp_id() + warp]);
    }
    return value;
  }
};

// A thread's part in a grid whose rows each have a team of 2^`lane_bits`.
template <typename Offset>
struct Seat {
  Lanes team;
  Offset row;

  static INLINE Seat among(Offset rows, u32 lane_bits) {
    const Offset row = Offset(blockIdx.x) * (blockDim.x >> lane_bits) + (threadIdx.x >> lane_bits);
    const u32 lanes = 1 << lane_bits;
    return {{threadIdx.x & (lanes - 1), lanes, row < rows}, lesser<Offset>(row, rows - 1)};
  }
};
