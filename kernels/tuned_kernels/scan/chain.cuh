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

// What a link has published: nothing yet, its own total, or the total up to and including it.
enum class Status : u32 { nothing, own, inclusive };

// `cells` starts as zeros, and has one for every 32 bits of every link's value. Each cell carries
// the status beside its part of the value, so a value of any size needs no fence.
template <typename Op, typename T>
struct Chain {
  static constexpr int PARTS = sizeof(T) / 4;

  volatile u64* cells;

  struct Entry {
    Status status;
    T value;
  };

  INLINE void publish(i64 link, Status status, T value) const {
    const auto parts = bit_cast<Array<u32, PARTS>>(value);
#pragma unroll
    for (int i = 0; i < PARTS; ++i) cells[link * PARTS + i] = u64(status) << 32 | parts[i];
  }

  INLINE Entry await(i64 link) const {
    if (link < 0) return {Status::inclusive, Op::template identity<T>()};
    for (;; back_off()) {
      const auto seen = unrolled<PARTS>([&](int i) -> u64 { return cells[link * PARTS + i]; });
      bool is_whole = seen[0] >> 32;
#pragma unroll
      for (int i = 1; i < PARTS; ++i) is_whole &= seen[i] >> 32 == seen[0] >> 32;
      const auto parts = unrolled<PARTS>([&](int i) { return u32(seen[i]); });
      if (is_whole) return {Status(seen[0] >> 32), bit_cast<T>(parts)};
    }
  }

  // The total of all earlier links, found by a whole warp, 32 links at a time. It walks back to an
  // inclusive total and then folds forwards one link after another. That is the order in which
  // every inclusive total was made, so the bits do not depend on which one it found.
  INLINE T look_back(i64 link) const {
    i64 window = link;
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
      if (window == link) return total;
      entry = await(window + lane_id());
    }
  }
};

// Called by every block of a grid with its tile's total. Returns that of all earlier tiles.
//
// A chain advances 32 links in two trips to L2, which memory outruns if each link is a tile. So a
// link is a group of 32 tiles, each of which scans the totals of those before it in the group.
// `cells` has room for the tiles and then the groups.
template <typename Op, typename T>
INLINE T total_before(u32 tile, T own, u64* cells) {
  __shared__ T shared_before;
  if (warp_id() == 0) {
    const Chain<Op, T> tiles = {cells}, groups = {cells + u64(gridDim.x) * tiles.PARTS};
    const u32 group = tile / WARP, place = tile % WARP;
    if (lane_id() == place) tiles.publish(tile, Status::own, own);
    __syncwarp();
    const auto in_group =
        warp_scan<Op>(lane_id() < place ? tiles.await(group * WARP + lane_id()).value : own);

    const bool ends_group = place == WARP - 1 && lane_id() == place;
    if (ends_group) groups.publish(group, Status::own, in_group.total);
    const T before = groups.look_back(group);
    if (ends_group) groups.publish(group, Status::inclusive, Op::combine(before, in_group.total));
    if (lane_id() == place) shared_before = Op::combine(before, in_group.before);
  }
  __syncthreads();
  return shared_before;
}
