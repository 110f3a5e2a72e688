// Passing a running total from tile to tile within one kernel (decoupled look-back).
//
// It cannot deadlock, whatever order blocks start in: a block draws its tile from a counter, so it
// only ever waits for blocks that are already running, and those publish before they wait.
#pragma once

#include "collectives.cuh"

// The number of blocks that asked before this one. `counter` starts at zero.
INLINE u32 draw_ticket(u32* counter) {
  __shared__ u32 shared_ticket;
  if (threadIdx.x == 0) shared_ticket = atomicAdd(counter, 1u);
  __syncthreads();
  return shared_ticket;
}

// One turn of a spin. The pause leaves the L2 to the blocks that are being waited for.
INLINE void back_off() { __nanosleep(40); }

// What a tile has published: nothing yet, its own total, or the total up to and including it.
enum class Status : u32 { nothing, own, inclusive };

// `cells` starts as zeros, and has one for every 32 bits of every tile's value. Each cell carries
// the status beside its part of the value, so a value of any size needs no fence.
template <typename Op, typename T>
struct Chain {
  static constexpr int PARTS = sizeof(T) / 4;

  volatile u64* cells;

  struct Entry {
    Status status;
    T value;
  };

  INLINE void publish(i64 tile, Status status, T value) const {
    const auto parts = bit_cast<Array<u32, PARTS>>(value);
#pragma unroll
    for (int i = 0; i < PARTS; ++i) cells[tile * PARTS + i] = u64(status) << 32 | parts[i];
  }

  INLINE Entry await(i64 tile) const {
    if (tile < 0) return {Status::inclusive, Op::template identity<T>()};
    for (;; back_off()) {
      const auto seen = unrolled<PARTS>([&](int i) -> u64 { return cells[tile * PARTS + i]; });
      bool is_whole = seen[0] >> 32;
#pragma unroll
      for (int i = 1; i < PARTS; ++i) is_whole &= seen[i] >> 32 == seen[0] >> 32;
      const auto parts = unrolled<PARTS>([&](int i) { return u32(seen[i]); });
      if (is_whole) return {Status(seen[0] >> 32), bit_cast<T>(parts)};
    }
  }

  // The total of all earlier tiles, found by a whole warp, 32 tiles at a time. It walks back to an
  // inclusive total and then folds forwards one tile after another. That is the order in which
  // every inclusive total was made, so the bits do not depend on which one it found.
  INLINE T look_back(i64 tile) const {
    i64 window = tile;
    Entry entry;
    do {
      window -= WARP;
      entry = await(window + lane_id());
    } while (!__any_sync(ALL_LANES, entry.status == Status::inclusive));

    T total = Op::template identity<T>();
    for (;;) {
      const u32 inclusive = __ballot_sync(ALL_LANES, entry.status == Status::inclusive);
#pragma unroll
      for (int lane = 0; lane < WARP; ++lane) {
        const T value = shuffle(entry.value, lane);
        total = inclusive >> lane & 1 ? value : Op::combine(total, value);
      }
      window += WARP;
      if (window == tile) return total;
      entry = await(window + lane_id());
    }
  }

  // Called by a whole block with its tile's total. Returns that of all earlier tiles.
  INLINE T join(i64 tile, T own) const {
    __shared__ T shared_before;
    if (warp_id() == 0) {
      if (lane_id() == 0) publish(tile, Status::own, own);
      const T before = look_back(tile);
      if (lane_id() == 0) {
        publish(tile, Status::inclusive, Op::combine(before, own));
        shared_before = before;
      }
    }
    __syncthreads();
    return shared_before;
  }
};
