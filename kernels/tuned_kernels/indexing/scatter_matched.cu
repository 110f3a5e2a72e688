// `scatter_sorted.cu` in one launch, for so few entries that a block has a thread for each. A block
// takes some lanes of one entry, and compares its key with all the others. It goes on only if its
// entry is the first to name that place.
#include "collectives.cuh"
#include "scatter_totals.cuh"

template <int THREADS, typename Partial, typename Dims, typename Source, typename Target,
          typename Entries, typename Keys, typename... Lookups>
__global__ void __launch_bounds__(THREADS, 2)
    scatter_matched(typename Dims::Offset lanes, typename Dims::Offset unit, Dims shape,
                    Source source, Target target, Entries entries, Keys keys, Lookups... lookups) {
  using Offset = typename Dims::Offset;
  __shared__ u32 shared_masks[THREADS / WARP], shared_matches[THREADS];

  const u32 count = entries.count, own = blockIdx.x % count;
  const auto key_of = [&](u32 entry) {
    return locate<false>(keys, entries.unravel(entry), lookups...);
  };
  const Offset key = key_of(own), other = key_of(threadIdx.x < count ? threadIdx.x : own);
  if (key == NOWHERE<Offset>) {
    if (threadIdx.x == 0) (lookups.report_if_bad(entries.unravel(own)), ...);
    return;
  }
  const bool matches = threadIdx.x < count && other == key;
  const u32 mask = __ballot_sync(ALL_LANES, matches);
  if (lane_id() == 0) shared_masks[warp_id()] = mask;
  __syncthreads();
  u32 found = 0;
#pragma unroll
  for (u32 warp = 0; warp < THREADS / WARP; ++warp) {
    if (matches && warp == warp_id()) {
      shared_matches[found + __popc(mask & (1u << lane_id()) - 1)] = threadIdx.x;
    }
    found += __popc(shared_masks[warp]);
  }
  __syncthreads();

  const Offset lane = Offset(blockIdx.x / count) * THREADS + threadIdx.x;
  if (shared_matches[0] != own || lane >= lanes) return;
  auto& place = target.address(shape.unravel(lane))[key * unit];
  Partial total = Partial::of(place);
  const auto read = [&](u32 n) {
    return source.template item<true>(shape.unravel(shared_matches[n] * lanes + lane));
  };
  // One index may come very often, as padding does, so several loads are in flight.
  constexpr u32 AT_ONCE = 16;
  u32 n = 0;
#pragma unroll 1
  for (; n + AT_ONCE <= found; n += AT_ONCE) {
    const auto items = unrolled<AT_ONCE>([&](u32 e) { return read(n + e); });
#pragma unroll
    for (u32 e = 0; e < AT_ONCE; ++e) total.add(Partial::of(items[e]));
  }
#pragma unroll 1
  for (; n < found; ++n) total.add(Partial::of(read(n)));
  place = total.result(found + 1);
}
