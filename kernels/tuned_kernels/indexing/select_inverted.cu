// Gathers rows in the order of their sources, so each source row leaves memory once however large
// the source is. A counting sort first groups the output rows by source. The copy then walks that
// list in equal shares, so its balance does not depend on how skewed the index is.
#include "select_tile.cuh"

// Scratch memory: a counter per source row, one for all bad indices, and one for the total.
struct Groups {
  u32* counters;
  u32 count;

  INLINE u32* of(i64 source) const { return counters + (u64(source) < count ? source : count - 1); }
  INLINE u32* total() const { return counters + count; }
};

template <int THREADS>
__global__ void __launch_bounds__(THREADS) clear_groups(Groups groups) {
  const u32 group = blockIdx.x * THREADS + threadIdx.x;
  if (group <= groups.count) groups.counters[group] = 0;
}

template <int THREADS, typename Index>
__global__ void __launch_bounds__(THREADS) count_groups(Groups groups, Index index, u32 picks) {
  const u32 target = blockIdx.x * THREADS + threadIdx.x;
  if (target < picks) atomicAdd(groups.of(index.read({{target}})), 1u);
}

// Turns each count into the start of the group's place in the list. Groups may stand in any order,
// so a warp reserves room for its 32 with one atomic and no scan has to cross warps.
template <int THREADS>
__global__ void __launch_bounds__(THREADS) place_groups(Groups groups) {
  const u32 group = blockIdx.x * THREADS + threadIdx.x, lane = threadIdx.x % WARP;
  const u32 size = group < groups.count ? groups.counters[group] : 0;
  u32 end = size;
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    const u32 before = __shfl_up_sync(ALL_LANES, end, step);
    if (lane >= step) end += before;
  }
  const u32 reserved = lane == WARP - 1 ? atomicAdd(groups.total(), end) : 0;
  const u32 start = __shfl_sync(ALL_LANES, reserved, WARP - 1) + end - size;
  if (group < groups.count) groups.counters[group] = start;
}

template <int THREADS, typename Index>
__global__ void __launch_bounds__(THREADS)
    list_targets(Groups groups, Index index, u32 picks, u32* targets) {
  const u32 target = blockIdx.x * THREADS + threadIdx.x;
  if (target < picks) targets[atomicAdd(groups.of(index.read({{target}})), 1u)] = target;
}

// `tiles` counts bands, then runs of the list, then the other dimensions.
template <int THREADS, int LANES, int ROWS, bool STREAM, typename Dims, typename View,
          typename Index>
__global__ void __launch_bounds__(THREADS)
    select_inverted(Dims tiles, typename Dims::Offset width, typename Dims::Offset picks, View out,
                    View in, Index index, Bounds bounds, const u32* targets) {
  const auto by_source = [&](typename Dims::Offset n) { return targets[n]; };
  select_tile<THREADS, LANES, ROWS, STREAM>(tiles.unravel(blockIdx.x), width, picks, by_source, out,
                                            in, index, bounds);
}
