// A block's stable sort of one tile of keys by one digit: the step that every radix sort repeats.
// A warp holds 32 * ITEMS consecutive keys, and a lane every 32nd of them. Thread d of the block
// keeps the accounts of digit d.
#pragma once

#include "collectives.cuh"

constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

// Keys are ordered by their low `bits` bits, in passes of `width` bits.
struct Radix {
  u32 bits, width;

  INLINE bool has_pass(u32 pass) const { return pass * width < bits; }

  template <typename Key>
  INLINE u32 digit(Key key, u32 pass) const {
    const u32 shift = pass * width, left = bits - shift;
    return u32(key >> shift) & ((1u << (left < width ? left : width)) - 1);
  }
};

// Fills a tile's unused end. It has the highest digit in every pass, so it stays at the end.
template <typename Key>
constexpr Key PADDING = Key(~Key());

// The place within its tile of a thread's `item`th key.
template <int ITEMS>
INLINE u32 place_of(int item) {
  return (warp_id() * ITEMS + item) * WARP + lane_id();
}

// The lanes that have this lane's digit. The hardware's own match takes a turn for each distinct
// value, and this a vote for each bit. From C++ the compiler makes twice the instructions.
INLINE u32 lanes_with_digit(u32 digit) {
#ifdef __CUDA_ARCH__
  u32 alike = ALL_LANES;
#pragma unroll
  for (int bit = 0; bit < DIGIT_BITS; ++bit) {
    u32 agree;
    asm volatile(
        "{ .reg .pred is_set; setp.ne.u32 is_set, %1, 0;"
        "  vote.sync.ballot.b32 %0, is_set, 0xffffffff; @!is_set not.b32 %0, %0; }"
        : "=r"(agree)
        : "r"(digit & 1 << bit));
    alike &= agree;
  }
  return alike;
#else
  return __match_any_sync(ALL_LANES, digit);
#endif
}

// Lives in shared memory. Call `rank`, and then `arrange`.
template <typename Key, typename Position, int THREADS, int ITEMS>
struct TileSorter {
  static_assert(THREADS >= DIGITS);
  static constexpr int WARPS = THREADS / WARP, SIZE = THREADS * ITEMS;

  Key keys[SIZE];
  Position positions[SIZE];
  // First how many keys each warp has of each digit, and then where the first of them goes.
  u32 counters[WARPS][DIGITS];

  struct Ranking {
    Array<u32, ITEMS> in_warp;  // For each key, the warp's earlier keys with the same digit.
    u32 count, start;           // Of this thread's digit, in the tile.
  };

  INLINE Key key(u32 rank) const { return keys[rank]; }
  INLINE Position place(u32 rank) const { return positions[rank]; }

  INLINE Ranking rank(const Array<Key, ITEMS>& own, Radix radix, u32 pass) {
    u32* of_warp = counters[warp_id()];
#pragma unroll
    for (int i = 0; i < DIGITS / WARP; ++i) of_warp[i * WARP + lane_id()] = 0;
    __syncwarp();

    Ranking ranking;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 digit = radix.digit(own[i], pass), alike = lanes_with_digit(digit);
      ranking.in_warp[i] = of_warp[digit] + __popc(alike & lanes_below());
      __syncwarp();
      if (alike >> lane_id() == 1) of_warp[digit] = ranking.in_warp[i] + 1;
      __syncwarp();
    }
    __syncthreads();

    const bool has_digit = threadIdx.x < DIGITS;
    const auto counts =
        unrolled<WARPS>([&](int warp) { return has_digit ? counters[warp][threadIdx.x] : 0; });
    ranking.count = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) ranking.count += counts[warp];
    ranking.start = block_scan<Sum, THREADS>(ranking.count).before;
    if (has_digit) {
      u32 next = ranking.start;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        counters[warp][threadIdx.x] = next;
        next += counts[warp];
      }
    }
    return ranking;
  }

  // Fills `keys` and `positions` in the digit's order. They can be read after the next barrier.
  INLINE void arrange(const Ranking& ranking, const Array<Key, ITEMS>& own,
                      const Array<Position, ITEMS>& own_positions, Radix radix, u32 pass) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 place = counters[warp_id()][radix.digit(own[i], pass)] + ranking.in_warp[i];
      keys[place] = own[i];
      positions[place] = own_positions[i];
    }
  }
};
