// `scatter_sorted.cu` in one launch, for up to MOST entries. A block takes some lanes of one entry,
// and compares its key with all the others. It goes on only if its entry is the first to name that
// place. A thread then takes UNROLL lanes, THREADS apart.
#include "collectives.cuh"
#include "dependent_launch.cuh"
#include "scatter_totals.cuh"

// Lists the entries below `count` that `matches`, in order, and returns their number. The whole
// block calls it. A warp takes a run of entries, and each thread keeps a bit for each of its own.
template <int THREADS, typename Matches>
INLINE u32 list_matches(u32 count, Matches matches, u16* shared_list) {
  __shared__ u32 shared_counts[THREADS / WARP];
  const u32 rounds = (count + THREADS - 1) / THREADS, first = warp_id() * rounds * WARP + lane_id();
  u32 bits = 0;
#pragma unroll 4
  for (u32 round = 0; round < rounds; ++round) {
    const u32 entry = first + round * WARP;
    bits |= u32(matches(entry < count ? entry : 0) && entry < count) << round;
  }
  const u32 in_warp = warp_reduce<Sum>(u32(__popc(bits)));
  if (lane_id() == 0) shared_counts[warp_id()] = in_warp;
  __syncthreads();

  u32 found = 0, listed = 0;
#pragma unroll
  for (u32 warp = 0; warp < THREADS / WARP; ++warp) {
    if (warp == warp_id()) listed = found;
    found += shared_counts[warp];
  }
  for (u32 round = 0; in_warp && round < rounds; ++round) {
    const u32 mask = __ballot_sync(ALL_LANES, bits >> round & 1);
    if (bits >> round & 1) {
      shared_list[listed + __popc(mask & (1u << lane_id()) - 1)] = first + round * WARP;
    }
    listed += __popc(mask);
  }
  __syncthreads();
  return found;
}

template <int MOST, int THREADS, int UNROLL, typename Partial, typename Dims, typename Source,
          typename Target, typename Entries, typename Keys, typename... Lookups>
__global__ void __launch_bounds__(THREADS, 512 / THREADS)
    scatter_matched(typename Dims::Offset lanes, typename Dims::Offset unit, Dims shape,
                    Source source, Target target, Entries entries, Keys keys, Lookups... lookups) {
  static_assert(MOST <= 32 * THREADS);
  using Offset = typename Dims::Offset;
  __shared__ u16 shared_matches[MOST];
  take_turn();

  const u32 count = entries.count, own = blockIdx.x % count;
  const auto key_of = [&](u32 entry) {
    return locate<false>(keys, entries.unravel(entry), lookups...);
  };
  const Offset key = key_of(own);
  const u32 found =
      list_matches<THREADS>(count, [&](u32 entry) { return key_of(entry) == key; }, shared_matches);
  if (key == NOWHERE<Offset>) {
    if (threadIdx.x == 0) (lookups.report_if_bad(entries.unravel(own)), ...);
    return;
  }
  const Offset first = Offset(blockIdx.x / count) * (THREADS * UNROLL) + threadIdx.x;
  if (shared_matches[0] != own || first >= lanes) return;

  // Past the end, a thread reads its first lane again, which keeps the loads free of branches.
  const auto is_inside = [&](int u) { return first + u * THREADS < lanes; };
  const auto lane = [&](int u) { return is_inside(u) ? first + u * THREADS : first; };
  const auto place = [&](int u) { return target.address(shape.unravel(lane(u))) + key * unit; };
  const auto read = [&](u32 n) {
    return unrolled<UNROLL>([&](int u) {
      return source.template item<true>(shape.unravel(shared_matches[n] * lanes + lane(u)));
    });
  };
  const auto own_items = read(0);
  auto totals = unrolled<UNROLL>([&](int u) { return Partial::of(*place(u)); });
  const auto add = [&](const auto& items) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) totals[u].add(Partial::of(items[u]));
  };
  add(own_items);
  // One index may come very often, as padding does, so several loads are in flight.
  constexpr u32 AT_ONCE = 8 / UNROLL;
  u32 n = 1;
#pragma unroll 1
  for (; n + AT_ONCE <= found; n += AT_ONCE) {
    const auto items = unrolled<AT_ONCE>([&](u32 e) { return read(n + e); });
#pragma unroll
    for (u32 e = 0; e < AT_ONCE; ++e) add(items[e]);
  }
#pragma unroll 1
  for (; n < found; ++n) add(read(n));
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (is_inside(u)) *place(u) = totals[u].result(found + 1);
  }
}
