// A block's choice of the least entries among many, kept in shared memory.
#pragma once

#include "select.cuh"

template <int THREADS, typename Key>
struct Taken {
  using Item = Entry<Key, u32>;

  Item* entries;
  u32 count;

  INLINE Key key(u32 rank) const { return entries[rank].key(); }
  INLINE u32 place(u32 rank) const { return entries[rank].place(); }

  // Takes the least of so many `candidates`, in no order. Their places are below `places`.
  template <typename KeyAt, typename PlaceAt>
  INLINE void take_least(u32 candidates, KeyAt key_at, PlaceAt place_at, u32 places) const {
    __shared__ u32 shared_taken;
    if (threadIdx.x == 0) shared_taken = 0;
    using Places = Search<u32, u32>;
    const auto search = settle<THREADS>(Search<Key, u32>::start(count - 1), candidates, key_at);
    const Key bound = search.bound();
    u32 last_place = ~0u;
    if (search.has_ties()) {
      // The first of the ties are wanted, which is a selection among their places.
      const u32 bits = (32 - __clz(places) + BUCKET_BITS - 1) / BUCKET_BITS * BUCKET_BITS;
      const auto place_if_tied = [&](u32 i) { return key_at(i) == bound ? place_at(i) : ~0u; };
      last_place =
          settle<THREADS>(Places::start(search.rank, bits), candidates, place_if_tied).bound();
    }
    sweep<THREADS>(0u, candidates, key_at, [&](Key key, u32 i) {
      if (key > bound || key == bound && place_at(i) > last_place) return;
      entries[atomicAdd(&shared_taken, 1u)] = Item::of(key, place_at(i));
    });
    __syncthreads();
  }

  // A bitonic network in which the lesser always goes first, so absent entries need no place.
  INLINE void sort() const {
    for (u32 run = 1; run < count; run *= 2) {
      for (u32 gap = run; gap > 0; gap /= 2) {
        for (u32 pair = threadIdx.x;; pair += THREADS) {
          const u32 lower = pair + (pair & ~(gap - 1));
          const u32 upper = lower ^ (gap == run ? 2 * run - 1 : gap);
          if (lower >= count) break;
          if (upper < count) put_in_order(entries[lower], entries[upper]);
        }
        __syncthreads();
      }
    }
  }
};
