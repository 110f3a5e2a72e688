// Radix selection: finding the key of one rank by counting digits, most significant first. Each
// pass keeps the one bucket that holds the rank, and no key is ever moved.
#pragma once

#include "results.cuh"

constexpr int BUCKET_BITS = 8, BUCKETS = 1 << BUCKET_BITS;

// Calls `visit(item_at(i), i)` for this thread's `i` below `end`, with several loads in flight.
template <int THREADS, typename Offset, typename ItemAt, typename Visit>
INLINE void sweep(Offset begin, Offset end, ItemAt item_at, Visit visit) {
  constexpr int UNROLL = 8;
  Offset first = begin + threadIdx.x;
  for (; first + (UNROLL - 1) * THREADS < end; first += UNROLL * THREADS) {
    const auto items = unrolled<UNROLL>([&](int u) { return item_at(first + u * THREADS); });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) visit(items[u], first + u * THREADS);
  }
#pragma unroll 2
  for (; first < end; first += THREADS) visit(item_at(first), first);
}

// What is known of the key of some rank: it is number `rank` of the `count` keys that equal `low`
// in all but their `open` lowest bits.
template <typename Key, typename Count>
struct Search {
  Key low;
  u32 open;
  Count rank, count;

  static INLINE Search start(Count rank, u32 bits = 8 * sizeof(Key)) {
    return {0, bits, rank, Count(~Count())};
  }

  // More digits tell nothing once the rank is its bucket's last. That spares most passes.
  INLINE bool is_settled() const { return open == 0 || !has_ties(); }

  // When settled, the keys up to `bound` are those up to the rank, and any ties that follow it.
  INLINE Key bound() const { return low | Key((Key(1) << open) - 1); }
  INLINE bool has_ties() const { return rank + 1 < count; }

  // Keys outside the search go to one more bucket. That is cheaper than a branch, as the hardware
  // merges a warp's increments of one address.
  INLINE void tally(Key key, u32* shared_counts) const {
    const auto digit = (key ^ low) >> (open - BUCKET_BITS);
    atomicAdd(shared_counts + (digit < BUCKETS ? digit : BUCKETS), 1u);
  }

  // Enters the bucket that holds the rank. A whole warp calls it.
  template <typename Tally>
  INLINE Search narrowed(const Tally* counts) const {
    constexpr int EACH = BUCKETS / WARP;
    const auto own = unrolled<EACH>([&](int i) -> Count { return counts[lane_id() * EACH + i]; });
    Count total = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) total += own[i];

    Count before = warp_scan<Sum>(total).before, found_rank = 0, found_count = 0;
    u32 digit = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (Count(rank - before) < own[i]) {
        digit = lane_id() * EACH + i, found_rank = rank - before, found_count = own[i];
      }
      before += own[i];
    }
    const u32 owner = __ffs(__ballot_sync(ALL_LANES, found_count)) - 1, left = open - BUCKET_BITS;
    return {Key(low | Key(shuffle(digit, owner)) << left), left, shuffle(found_rank, owner),
            shuffle(found_count, owner)};
  }
};

template <int THREADS>
INLINE void clear_buckets(u32* shared_counts) {
  for (u32 i = threadIdx.x; i <= BUCKETS; i += THREADS) shared_counts[i] = 0;
  __syncthreads();
}

// Settles a search among `key_at(0)` to `key_at(count - 1)`. The whole block calls it.
template <int THREADS, typename Key, typename KeyAt>
INLINE Search<Key, u32> settle(Search<Key, u32> search, u32 count, KeyAt key_at) {
  // Both are aligned, or a wide read of one would take in a word of the other.
  alignas(16) __shared__ Search<Key, u32> shared_search;
  alignas(16) __shared__ u32 shared_counts[BUCKETS + 1];
  clear_buckets<THREADS>(shared_counts);
  do {
    sweep<THREADS>(0u, count, key_at, [&](Key key, u32) { search.tally(key, shared_counts); });
    __syncthreads();
    if (warp_id() == 0) {
      search = search.narrowed(shared_counts);
      if (lane_id() == 0) shared_search = search;
#pragma unroll
      for (int i = 0; i < BUCKETS / WARP; ++i) shared_counts[lane_id() * (BUCKETS / WARP) + i] = 0;
    }
    __syncthreads();
    search = shared_search;
  } while (!search.is_settled());
  return search;
}

// The keys on either side of a settled search's bound, among those seen so far. It is its own `Op`.
template <typename Element, typename Offset>
struct Neighbours {
  using Key = typename Order<Element>::Key;
  using Item = Entry<Key, Offset>;

  // Its key is complemented, so the least is the greatest key at its first place. A NaN counts as
  // below, and so wins.
  Item below;
  Key above;

  template <typename T = Neighbours>
  static INLINE Neighbours identity() {
    return {Item::last(), Order<Element>::HIGHEST};
  }

  static INLINE Neighbours combine(Neighbours first, Neighbours second) {
    return {lesser(first.below, second.below), lesser(first.above, second.above)};
  }

  INLINE void see(Key key, Offset place, Key bound) {
    const Item item = Item::of(~key, place);
    if ((key <= bound | Order<Element>::is_nan(key)) & item < below) below = item;
    if (key > bound) above = lesser(above, key);
  }

  template <typename Count>
  INLINE Found<Key, Offset> found(const Search<Key, Count>& search) const {
    const Key key = ~below.key();
    return {key, search.has_ties() ? key : above, below.place()};
  }
};

// A row's keys, for a block that sweeps them several times. STAGED keeps them in `shared_keys`.
template <int THREADS, bool STAGED, typename Row, typename Key>
INLINE auto keys_to_sweep(const Row& row, u32 width, Key* shared_keys) {
  const auto read = [&row](u32 place) { return row.key(place); };
  if constexpr (STAGED) {
    // No barrier is needed: every sweep gives a thread the same places.
    sweep<THREADS>(0u, width, read, [&](Key key, u32 place) { shared_keys[place] = key; });
    return [shared_keys](u32 place) { return shared_keys[place]; };
  } else {
    return read;
  }
}
