// Working through the rows of a triangle in one kernel, each as soon as those that it needs are
// done.
//
// A warp draws its rows from a counter, so it only ever waits for warps that are already running.
// No lane blocks: each looks whether it can go on, and the warp loops until all are through. So
// there is no analysis of the pattern, and no order of blocks can deadlock.
#pragma once

#include "collectives.cuh"
#include "math.cuh"
#include "matrix.cuh"

// `workspace` starts as zeros: the counter, and then cells in which rows say that they are done.
// `failure` starts as zero too, and ends as the number of rows from the first bad one to the end.
struct Sweep {
  u64* workspace;
  i64* failure;
  u64 pause;
  u64 lane_bits;  // A row has a team of 2^`lane_bits` lanes.

  INLINE u32 lanes() const { return 1 << lane_bits; }
  INLINE u32 lane() const { return threadIdx.x & (lanes() - 1); }
  INLINE u32 leader() const { return lane_id() - lane(); }
  INLINE volatile u64* cells() const { return workspace + 1; }

  INLINE i64 draw_ticket() const {
    return shuffle(lane_id() == 0 ? atomicAdd(workspace, u64(1)) : u64(0), 0);
  }

  // The first of the rows that go with a ticket.
  INLINE i64 first_of(i64 ticket) const { return ticket * (WARP >> lane_bits); }
  INLINE u32 team() const { return lane_id() >> lane_bits; }

  // A warp that cannot go on leaves the multiprocessor, and the L2, to those that can.
  INLINE void rest() const {
#ifdef __CUDA_ARCH__
    if (pause) __nanosleep(pause);
#endif
  }

  INLINE void fail(i64 row, i64 rows) const { atomicMax(failure, rows - row); }

  // Every lane of the warp must call these two.
  template <typename T>
  INLINE T team_total(T own) const {
    for (u32 step = 1; step < lanes(); step *= 2) own = own + shuffle_xor(own, step);
    return own;
  }

  INLINE bool whole_team(bool holds) const {
    return !(__ballot_sync(ALL_LANES, !holds) >> leader() & ALL_LANES >> (WARP - lanes()));
  }
};
