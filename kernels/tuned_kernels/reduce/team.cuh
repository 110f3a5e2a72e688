// The threads that share a row, and how they combine their values.
//
// The geometry is an argument and not a template parameter: it costs a few instructions a thread,
// and one compiled kernel then serves every width and most of the search space.
#pragma once

#include "collectives.cuh"
#include "layout.cuh"
#include "shared.cuh"

template <typename Offset>
struct Place {
  Offset row;
  u32 member, members;  // This thread among all that share the row.
  u32 block;            // This block among those that do.
  bool leads_block;     // Whether it is the row's first thread in this block.
};

// `span` neighbouring threads work on 2^spread_bits neighbouring rows, and take them in turns. A
// span is a power of two up to a warp, or else the whole block. `blocks` blocks share each row.
struct Team {
  Divisor<u32> span, blocks;
  u32 spread_bits, spans_per_block;

  template <typename Offset>
  INLINE Place<Offset> place() const {
    const u32 own_span = span.divide(threadIdx.x), within = threadIdx.x - own_span * span.value;
    const u32 group = blocks.divide(blockIdx.x), block = blockIdx.x - group * blocks.value;
    const u32 lanes = span.value >> spread_bits;
    const Offset first_row = (Offset(group) * spans_per_block + own_span) << spread_bits;
    return {first_row + (within & (spread() - 1)), block * lanes + (within >> spread_bits),
            lanes * blocks.value, block, within < spread()};
  }

  // The total of a row's values in this block. Every thread calls it, and a row's first thread gets
  // it; with TO_ALL, so do the others. It needs a T of dynamic shared memory per warp and row.
  template <typename Op, bool TO_ALL, typename T>
  INLINE T total(T value) const {
    value = in_warp<Op>(value);
    if (span.value <= WARP) return value;
    T* const shared_totals = dynamic_shared<T>();
    if (lane_id() < spread()) shared_totals[warp_id() << spread_bits | lane_id()] = value;
    __syncthreads();
    if (TO_ALL || warp_id() == 0) {
      const u32 count = span.value / WARP << spread_bits;
      value = lane_id() < count ? shared_totals[lane_id()] : Op::template identity<T>();
#pragma unroll 1
      for (u32 i = lane_id() + WARP; i < count; i += WARP) {
        value = Op::combine(value, shared_totals[i]);
      }
      value = in_warp<Op>(value);
    }
    if (TO_ALL) __syncthreads();  // The next total will write there again.
    return value;
  }

 private:
  INLINE u32 spread() const { return 1u << spread_bits; }

  template <typename Op, typename T>
  INLINE T in_warp(T value) const {
    if (span.value >= WARP && spread_bits == 0) return warp_reduce<Op>(value);
#pragma unroll 1
    for (u32 step = spread(); step < span.value && step < WARP; step *= 2) {
      value = Op::combine(value, shuffle_xor(value, step));
    }
    return value;
  }
};
