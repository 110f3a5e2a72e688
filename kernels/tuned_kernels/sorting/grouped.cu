// The least k entries of long rows, in little more than one read.
//
// Cut a row into groups. Its least k entries all lie in the k groups whose own least are lowest. So
// one kernel streams the input and keeps a key for each group, and a block then selects twice for
// each row: among the groups, and among the elements of the k that it chose. No threshold is
// guessed, so sorted or equal values cost what random ones do.
#include "shared.cuh"
#include "take.cuh"

template <typename Key>
INLINE Key least_in_warp(Key key) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Key) <= 4) return __reduce_min_sync(ALL_LANES, u32(key));
#endif
  return warp_reduce<Least>(BitsOfSize<(sizeof(Key) <= 4 ? 4 : 8)>(key));
}

// A warp reads ITEMS * 32 neighbours, which are one group or several. A row has `spans` of those.
template <int THREADS, int ITEMS, int GROUP, typename Source, typename Key = typename Source::Key>
__global__ void __launch_bounds__(THREADS)
    least_of_groups(Source source, Divisor<u32> spans, u32 groups, Key* leaders) {
  constexpr int EACH = GROUP / WARP, GROUPS = ITEMS / EACH;
  const u32 warp = blockIdx.x * (THREADS / WARP) + warp_id(), number = spans.divide(warp);
  if (number >= source.rows()) return;
  const auto row = source.row(number);
  const u32 span = warp - number * spans.value, first = span * ITEMS * WARP + lane_id();

  // Past the row's end its last element is read again, which is in the last group already.
  const u32 last = source.width() - 1;
  const auto own = unrolled<ITEMS>([&](int i) { return row.key(lesser(first + i * WARP, last)); });
  Key kept = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    Key least = own[group * EACH];
#pragma unroll
    for (int i = 1; i < EACH; ++i) least = lesser(least, own[group * EACH + i]);
    least = least_in_warp(least);
    if (lane_id() == group) kept = least;
  }
  const u32 group = span * GROUPS + lane_id();
  if (lane_id() < GROUPS && group < groups) leaders[u64(number) * groups + group] = kept;
}

// Shared memory holds k groups and k entries.
template <int THREADS, typename Source, typename Results, typename Key = typename Source::Key>
__global__ void __launch_bounds__(THREADS)
    select_from_groups(Source source, Results listing, u32 group_bits, u32 groups,
                       const Key* leaders) {
  const u32 k = listing.count, width = source.width();
  const Taken<THREADS, Key> chosen = {dynamic_shared<Entry<Key, u32>>(), k};
  const Taken<THREADS, Key> taken = {chosen.entries + k, k};

  leaders += u64(blockIdx.x) * groups;
  chosen.take_least(
      groups, [&](u32 group) { return leaders[group]; }, [](u32 group) { return group; }, groups);

  const auto row = source.row(blockIdx.x);
  const auto place_at = [&](u32 i) {
    return chosen.place(i >> group_bits) << group_bits | i & ((1 << group_bits) - 1);
  };
  const auto key_at = [&](u32 i) {
    const u32 place = place_at(i);
    const Key key = row.key(lesser(place, width - 1));
    return place < width ? key : Key(~Key());
  };
  taken.take_least(k << group_bits, key_at, place_at, groups << group_bits);
  taken.sort();
  listing.finish(row, taken, Lanes::whole_block());
}
