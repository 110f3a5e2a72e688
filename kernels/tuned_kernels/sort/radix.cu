// A stable radix sort of keys with their positions, least significant digit first.
//
// One kernel counts the digits of every pass. Each pass then reads and writes the keys once: a
// block sorts its tile in shared memory, learns from the tiles before it where its run of each
// digit goes, and writes those runs. Keys that fit in one tile take a single kernel instead.
#include "../scan/chain.cuh"
#include "shared.cuh"
#include "tile.cuh"

template <int THREADS, int ITEMS, typename Key, typename Position>
__global__ void __launch_bounds__(THREADS)
    sort_one_tile(const Key* keys, u64 stride, u64 count, Radix radix, Key* sorted_keys,
                  Position* sorted_positions) {
  auto& sorter = *dynamic_shared<TileSorter<Key, Position, THREADS, ITEMS>>();
  auto positions = unrolled<ITEMS>([](int i) -> Position { return place_of<ITEMS>(i); });
  auto own = unrolled<ITEMS>([&](int i) {
    return positions[i] < count ? keys[positions[i] * stride] : radix.padding<Key>();
  });
  for (u32 pass = 0; radix.has_pass(pass); ++pass) {
    sorter.arrange(sorter.rank(own, radix, pass), own, positions, radix, pass);
    __syncthreads();
    own = unrolled<ITEMS>([&](int i) { return sorter.keys[place_of<ITEMS>(i)]; });
    positions = unrolled<ITEMS>([&](int i) { return sorter.positions[place_of<ITEMS>(i)]; });
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (place_of<ITEMS>(i) >= count) return;
    sorted_keys[place_of<ITEMS>(i)] = own[i];
    sorted_positions[place_of<ITEMS>(i)] = positions[i];
  }
}

// What the blocks of one pass share. It starts as zeros.
struct PassState {
  u64 digit_counts[DIGITS];
  u32 tickets;
};

// A block counts `share` consecutive keys.
template <int THREADS, typename Key>
__global__ void __launch_bounds__(THREADS) count_digits(const Key* keys, u64 stride, u64 count,
                                                        Radix radix, u64 share, PassState* passes) {
  constexpr int UNROLL = 8, MOST_PASSES = sizeof(Key);
  __shared__ u32 shared_counts[MOST_PASSES * DIGITS];
  for (u32 i = threadIdx.x; i < MOST_PASSES * DIGITS; i += THREADS) shared_counts[i] = 0;
  __syncthreads();

  const u64 begin = blockIdx.x * share, end = begin + share < count ? begin + share : count;
  for (u64 first = begin + threadIdx.x; first < end; first += UNROLL * THREADS) {
    const auto is_inside = [&](int u) { return first + u * THREADS < end; };
    const auto own = unrolled<UNROLL>(
        [&](int u) { return is_inside(u) ? keys[(first + u * THREADS) * stride] : Key(); });
    for (u32 pass = 0; radix.has_pass(pass); ++pass) {
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        if (is_inside(u)) atomicAdd(shared_counts + pass * DIGITS + radix.digit(own[u], pass), 1u);
      }
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < MOST_PASSES * DIGITS; i += THREADS) {
    const u64 counted = shared_counts[i];
    if (counted) atomicAdd(passes[i / DIGITS].digit_counts + i % DIGITS, counted);
  }
}

// A chain of counts for each digit, which one thread follows. A cell's top byte holds its status
// and its pass, so that what an earlier pass left reads as nothing and no pass has to clear.
struct DigitChain {
  static constexpr int COUNT_BITS = 56;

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
      while ((cell = *earlier) < tag(Status::own)) back_off();
      total += cell & ((u64(1) << COUNT_BITS) - 1);
      if (cell >= tag(Status::inclusive)) return total;
    }
  }
};

// Pass 0 makes the positions, and does not read `positions`.
template <int THREADS, int ITEMS, typename Key, typename Position>
__global__ void __launch_bounds__(THREADS)
    sort_pass(const Key* keys, u64 stride, u64 count, Radix radix, const Position* positions,
              Key* sorted_keys, Position* sorted_positions, PassState* passes, u64* cells,
              u32 pass) {
  using Sorter = TileSorter<Key, Position, THREADS, ITEMS>;
  auto& sorter = *dynamic_shared<Sorter>();
  // What to add to a key's place in the sorted tile to get its place in the output.
  __shared__ Position shared_shifts[DIGITS];

  const u64 tile = draw_ticket(&passes[pass].tickets), start = tile * Sorter::SIZE;
  const u32 size = count - start < Sorter::SIZE ? count - start : Sorter::SIZE;
  const auto own = unrolled<ITEMS>([&](int i) {
    const u32 place = place_of<ITEMS>(i);
    return place < size ? keys[(start + place) * stride] : radix.padding<Key>();
  });

  // Padding is counted too, but only by the last tile, which no other looks back at.
  const auto ranking = sorter.rank(own, radix, pass);
  const bool has_digit = threadIdx.x < DIGITS;
  const DigitChain chain = {cells, pass};
  if (has_digit && tile > 0) chain.publish(tile, Status::own, ranking.count);

  const auto own_positions = unrolled<ITEMS>([&](int i) -> Position {
    const u32 place = place_of<ITEMS>(i);
    return pass > 0 && place < size ? positions[start + place] : start + place;
  });
  sorter.arrange(ranking, own, own_positions, radix, pass);

  // Tile 0 starts each digit's chain at the number of keys that have a lower digit.
  u64 before = 0;
  if (tile == 0) {
    before =
        block_scan<Sum, THREADS>(has_digit ? passes[pass].digit_counts[threadIdx.x] : 0).before;
  }
  if (has_digit) {
    if (tile > 0) before = chain.look_back(tile);
    chain.publish(tile, Status::inclusive, before + ranking.count);
    shared_shifts[threadIdx.x] = before - ranking.start;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const u32 place = i * THREADS + threadIdx.x;
    if (place >= size) return;
    const Key key = sorter.keys[place];
    const Position target = shared_shifts[radix.digit(key, pass)] + place;
    sorted_keys[target] = key;
    sorted_positions[target] = sorter.positions[place];
  }
}
