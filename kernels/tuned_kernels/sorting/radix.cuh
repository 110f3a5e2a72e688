// A stable radix sort of each row's keys with their places, least significant digit first.
//
// One kernel counts the digits of every pass. Each pass then reads and writes the keys once: a
// block sorts its tile in shared memory, learns from the row's earlier tiles where its run of each
// digit goes, and writes those runs. Rows that fit in one tile take a single kernel instead.
#pragma once

#include "../scan/chain.cuh"
#include "dependent_launch.cuh"
#include "results.cuh"
#include "shared.cuh"
#include "tile.cuh"

template <int THREADS, int ITEMS, typename Source, typename Results>
__global__ void __launch_bounds__(THREADS)
    sort_one_tile(Source source, Results results, Radix radix) {
  using Key = typename Source::Key;
  auto& sorter = *dynamic_shared<TileSorter<Key, u16, THREADS, ITEMS>>();
  take_turn();
  const auto row = source.row(blockIdx.x);
  auto places = unrolled<ITEMS>([](int i) -> u16 { return place_of<ITEMS>(i); });
  auto own = unrolled<ITEMS>(
      [&](int i) { return places[i] < source.width() ? row.key(places[i]) : PADDING<Key>; });
  for (u32 pass = 0;; ++pass) {
    sorter.arrange(sorter.rank(own, radix, pass), own, places, radix, pass);
    __syncthreads();
    if (!radix.has_pass(pass + 1)) break;
    own = unrolled<ITEMS>([&](int i) { return sorter.key(place_of<ITEMS>(i)); });
    places = unrolled<ITEMS>([&](int i) { return sorter.place(place_of<ITEMS>(i)); });
  }
  results.finish(row, sorter, Lanes::whole_block());
}

// Each of a row's `shares` blocks counts `share` consecutive keys. `counts` starts as zeros, and
// has DIGITS for each pass of each row.
template <int THREADS, typename Source>
__global__ void __launch_bounds__(THREADS)
    count_digits(Source source, Radix radix, u32 passes, u32 shares, u32 share, u64* counts) {
  using Key = typename Source::Key;
  using Offset = typename Source::Offset;
  constexpr int UNROLL = 8;
  __shared__ u32 shared_counts[sizeof(Key) * DIGITS];
  take_turn();
  for (u32 i = threadIdx.x; i < passes * DIGITS; i += THREADS) shared_counts[i] = 0;
  __syncthreads();

  const u32 number = blockIdx.x / shares;
  const auto row = source.row(number);
  const Offset begin = Offset(blockIdx.x % shares) * share;
  const Offset end = lesser<Offset>(begin + share, source.width());
  for (Offset first = begin + threadIdx.x; first < end; first += UNROLL * THREADS) {
    const auto is_inside = [&](int u) { return first + u * THREADS < end; };
    const auto own =
        unrolled<UNROLL>([&](int u) { return row.key(lesser(first + u * THREADS, end - 1)); });
    for (u32 pass = 0; pass < passes; ++pass) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (is_inside(u)) atomicAdd(shared_counts + pass * DIGITS + radix.digit(own[u], pass), 1u);
      }
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < passes * DIGITS; i += THREADS) {
    const u64 counted = shared_counts[i];
    if (counted) atomicAdd(counts + u64(number) * passes * DIGITS + i, counted);
  }
}

// A chain of counts for each digit, which one thread follows. A cell's top byte holds its status
// and its pass, so that what an earlier pass left reads as nothing and no pass has to clear.
struct DigitChain {
  static constexpr int COUNT_BITS = 56;
  enum Status : u32 { nothing, own, inclusive };

  volatile u64* cells;
  u32 pass;

  INLINE u64 tag(Status status) const { return u64(2 * pass + u32(status)) << COUNT_BITS; }

  INLINE void publish(u64 tile, Status status, u64 count) const {
    cells[tile * DIGITS + threadIdx.x] = tag(status) | count;
  }

  // The walk ends at tile 0 at the latest, which publishes only an inclusive count.
  INLINE u64 look_back(u64 tile) const {
    for (u64 total = 0;;) {
      const volatile u64* earlier = cells + --tile * DIGITS + threadIdx.x;
      u64 cell;
      while ((cell = *earlier) < tag(own)) back_off();
      total += cell & ((u64(1) << COUNT_BITS) - 1);
      if (cell >= tag(inclusive)) return total;
    }
  }
};

// Keys and their places in global memory, row after row. A sort of values alone may keep no places.
template <typename Key, typename Offset, bool HAS_PLACES_>
struct Pairs {
  static constexpr bool HAS_PLACES = HAS_PLACES_;

  Key* keys;
  Offset* places;

  INLINE Pairs from(u64 first) const { return {keys + first, places + first}; }
  INLINE Key key(Offset rank) const { return keys[rank]; }
  INLINE Offset place(Offset rank) const { return places[rank]; }
};

// What the blocks of one pass share. All that it points to starts as zeros.
struct Pass {
  u32* tickets;
  const u64* counts;
  u64* cells;
  u32 number, passes;
};

// Left alone, the compiler takes so many registers that too few blocks overlap their waits.
constexpr int blocks_to_fit(int threads, int items, int key_bytes) {
  const int registers = 28 + items * (key_bytes > 4 ? 4 : 3);
  return (1 << 16) / (threads * registers);
}

// The first pass reads `source`, and the others `from`. The last writes a `listing` if there is
// one, and the others write `to`. A row has `tiles` tiles.
template <int THREADS, int ITEMS, typename Source, typename Results, typename Buffer>
__global__ void __launch_bounds__(THREADS,
                                  blocks_to_fit(THREADS, ITEMS, sizeof(typename Source::Key)))
    sort_pass(Source source, Results listing, Radix radix, Buffer from, Buffer to, Pass pass,
              Divisor<u32> tiles) {
  using Key = typename Source::Key;
  using Offset = typename Source::Offset;
  using Sorter = TileSorter<Key, Offset, THREADS, ITEMS>;
  auto& sorter = *dynamic_shared<Sorter>();
  // What to add to a key's place in the sorted tile to get its place in the row.
  __shared__ Offset shared_shifts[DIGITS];
  take_turn();

  const u32 ticket = draw_ticket(pass.tickets + pass.number), number = tiles.divide(ticket);
  const u32 tile = ticket - number * tiles.value;
  const Offset start = Offset(tile) * Sorter::SIZE;
  const u32 size = lesser<Offset>(source.width() - start, Sorter::SIZE);
  const u64 row_start = u64(number) * source.width();
  const auto in_tile = from.from(row_start + start + place_of<ITEMS>(0));

  Array<Key, ITEMS> own;
  if (pass.number == 0) {
    const auto row = source.row(number);
    own = unrolled<ITEMS>([&](int i) {
      const Key key = row.key(start + lesser(place_of<ITEMS>(i), size - 1));
      return place_of<ITEMS>(i) < size ? key : PADDING<Key>;
    });
  } else {
    own = unrolled<ITEMS>(
        [&](int i) { return place_of<ITEMS>(i) < size ? in_tile.keys[i * WARP] : PADDING<Key>; });
  }

  // Padding is counted too, but only by a row's last tile, which no other looks back at.
  const auto ranking = sorter.rank(own, radix, pass.number);
  const bool has_digit = threadIdx.x < DIGITS;
  const DigitChain chain = {pass.cells, pass.number};
  if (has_digit && tile > 0) chain.publish(ticket, DigitChain::own, ranking.count);

  const auto places = unrolled<ITEMS>([&](int i) -> Offset {
    const u32 place = place_of<ITEMS>(i);
    if constexpr (!Buffer::HAS_PLACES) return 0;
    return pass.number > 0 && place < size ? in_tile.places[i * WARP] : start + place;
  });
  sorter.arrange(ranking, own, places, radix, pass.number);

  // Tile 0 starts each digit's chain at the number of keys that have a lower digit.
  u64 before = 0;
  if (tile == 0) {
    const u64* counts = pass.counts + (u64(number) * pass.passes + pass.number) * DIGITS;
    before = block_scan<Sum, THREADS>(has_digit ? counts[threadIdx.x] : 0).before;
  }
  if (has_digit) {
    if (tile > 0) before = chain.look_back(ticket);
    chain.publish(ticket, DigitChain::inclusive, before + ranking.count);
    shared_shifts[threadIdx.x] = before - ranking.start;
  }
  __syncthreads();

  const auto scatter = [&](auto put) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 rank = i * THREADS + threadIdx.x;
      const Key key = sorter.key(rank);
      const Offset target = shared_shifts[radix.digit(key, pass.number)] + rank;
      const Offset place = sorter.place(rank);
      if (rank < size) put(target, key, place);
    }
  };
  if constexpr (is_given<Results>) {
    if (pass.number + 1 == pass.passes) {
      const auto row = source.row(number);
      return scatter([&](Offset rank, Key key, Offset place) {
        if (rank < listing.count) listing.put(row, rank, key, place);
      });
    }
  }
  const auto in_row = to.from(row_start);
  scatter([&](Offset rank, Key key, Offset place) {
    in_row.keys[rank] = key;
    if constexpr (Buffer::HAS_PLACES) in_row.places[rank] = place;
  });
}
