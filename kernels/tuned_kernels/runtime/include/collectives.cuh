// Reductions and scans across a warp or a block, every thread of which must take part.
//
// An `Op` has `identity<T>()` and an associative `combine(earlier, later)`. The order in which
// values are combined is fixed, so floats give the same bits in every run.
#pragma once

#include "numbers.cuh"

struct Sum {
  template <typename T>
  static INLINE T identity() {
    return T{};
  }
  template <typename T>
  static INLINE T combine(T earlier, T later) {
    return earlier + later;
  }
};

struct Product {
  template <typename T>
  static INLINE T identity() {
    return convert<T>(1);
  }
  template <typename T>
  static INLINE T combine(T earlier, T later) {
    return earlier * later;
  }
};

// `Op` on each element of a pack.
template <typename Op, typename T, int PACK>
struct Each {
  using Totals = Array<T, PACK>;

  template <typename>
  static INLINE Totals identity() {
    return unrolled<PACK>([](int) { return Op::template identity<T>(); });
  }
  static INLINE Totals combine(const Totals& earlier, const Totals& later) {
    return unrolled<PACK>([&](int i) { return Op::combine(earlier[i], later[i]); });
  }
};

INLINE u32 lane_id() { return threadIdx.x % WARP; }
INLINE u32 warp_id() { return threadIdx.x / WARP; }
INLINE u32 lanes_below() { return (1u << lane_id()) - 1; }

// `move` applied to each 32 bits of a value.
template <typename T, typename Move>
INLINE T by_words(T value, Move move) {
  static_assert(sizeof(T) % 4 == 0);
  auto words = bit_cast<Array<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = move(words[i]);
  return bit_cast<T>(words);
}

template <typename T>
INLINE T shuffle(T value, u32 lane) {
  return by_words(value, [&](u32 word) { return __shfl_sync(ALL_LANES, word, lane); });
}

template <typename T>
INLINE T shuffle_up(T value, u32 distance) {
  return by_words(value, [&](u32 word) { return __shfl_up_sync(ALL_LANES, word, distance); });
}

template <typename T>
INLINE T shuffle_xor(T value, u32 flipped) {
  return by_words(value, [&](u32 word) { return __shfl_xor_sync(ALL_LANES, word, flipped); });
}

// Every lane gets the total of its group of LANES. `Op` must be commutative.
template <typename Op, int LANES = WARP, typename T>
INLINE T warp_reduce(T value) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) value = Op::combine(value, shuffle_xor(value, step));
  return value;
}

template <typename T>
struct Scanned {
  T before;  // The values of all earlier threads, combined.
  T total;
};

template <typename Op, typename T>
INLINE Scanned<T> warp_scan(T value) {
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    const T earlier = shuffle_up(value, step);
    if (lane_id() >= step) value = Op::combine(earlier, value);
  }
  const T before = shuffle_up(value, 1);
  return {lane_id() ? before : Op::template identity<T>(), shuffle(value, WARP - 1)};
}

// Scans one value per warp. A barrier must stand between two calls with the same parameters.
template <typename Op, int THREADS, typename T>
INLINE Scanned<T> scan_across_warps(T of_warp) {
  __shared__ T shared_totals[THREADS / WARP];
  if (lane_id() == 0) shared_totals[warp_id()] = of_warp;
  __syncthreads();
  Scanned<T> scanned = {Op::template identity<T>(), shared_totals[0]};
#pragma unroll
  for (u32 warp = 1; warp < THREADS / WARP; ++warp) {
    if (warp == warp_id()) scanned.before = scanned.total;
    scanned.total = Op::combine(scanned.total, shared_totals[warp]);
  }
  return scanned;
}

// As with `scan_across_warps`, a barrier must stand between two calls.
template <typename Op, int THREADS, typename T>
INLINE Scanned<T> block_scan(T value) {
  const auto lanes = warp_scan<Op>(value);
  const auto warps = scan_across_warps<Op, THREADS>(lanes.total);
  return {Op::combine(warps.before, lanes.before), warps.total};
}

template <typename Op, int THREADS, typename T>
INLINE T block_reduce(T value) {
  return scan_across_warps<Op, THREADS>(warp_reduce<Op>(value)).total;
}
