// Hopper's asynchronous machinery: barriers in shared memory, TMA, and wgmma's fences.
// Shared memory is named by its 32-bit address.
#pragma once

#include "collectives.cuh"
#include "packs.cuh"

constexpr int WARPGROUP = 128;

// A `CUtensorMap` of rank 3, whose boxes are 128 bytes wide and swizzled.
struct alignas(64) TensorMap {
  u64 opaque[16];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // With several BLOCKS, each block of the cluster gets the box, and counts it on its own barrier.
  template <int BLOCKS>
  INLINE void load(u32 to, u32 barrier, u32 inner, u32 outer, u32 matrix) const {
    if constexpr (BLOCKS == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
          "{%3, %4, %5}], [%2];" ::"r"(to),
          "l"(this), "r"(barrier), "r"(inner), "r"(outer), "r"(matrix)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
          "cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
          "l"(this), "r"(barrier), "r"(inner), "r"(outer), "r"(matrix), "h"(u16((1 << BLOCKS) - 1))
          : "memory");
    }
  }

  INLINE void store(u32 from, u32 inner, u32 outer, u32 matrix) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(
            this),
        "r"(from), "r"(inner), "r"(outer), "r"(matrix)
        : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
};

// Waits until all but the last PENDING of this thread's stores have read their shared memory.
template <int PENDING>
INLINE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Lets TMA and wgmma see the writes to shared memory that this thread has made or seen.
INLINE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  u32 address;

  INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives when this thread's calls of `copy_or_zero` have ended, and does not wait for that.
  INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  INLINE void arrive_in(u32 block) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  // Waits for the end of the phase that has this parity. A new barrier has just ended an odd one.
  INLINE void await(u32 parity) const {
    asm volatile(
        "{ .reg .pred is_over; again: mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1; "
        "@!is_over bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of stages, each with a barrier that says it is full and one that it is empty.
struct Queue {
  u32 barriers, stages, stage = 0, phase = 0;

  INLINE void init(u32 producers, u32 consumers) const {
#pragma unroll 1
    for (u32 each = 0; each < 2 * stages; ++each)
      Barrier{barriers + 8 * each}.init(each % 2 ? consumers : producers);
  }

  INLINE u32 end() const { return barriers + 16 * stages; }
  INLINE Barrier full() const { return {barriers + 16 * stage}; }
  INLINE Barrier empty() const { return {barriers + 16 * stage + 8}; }
  INLINE void await_full() const { full().await(phase); }
  INLINE void await_empty() const { empty().await(phase ^ 1); }

  INLINE void advance() {
    const bool wraps = stage + 1 == stages;
    phase ^= wraps;
    stage = wraps ? 0 : stage + 1;
  }
};

// Has TMA bring consecutive bytes, and count them on `barrier`.
INLINE void copy_in_bulk(u32 to, const void* from, u32 bytes, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Starts a copy of 16 bytes, which passes through no register.
INLINE void copy_or_zero(bool is_wanted, u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
               "l"(__cvta_generic_to_global(from)), "r"(is_wanted ? 16 : 0)
               : "memory");
}

INLINE void store_shared(u32 to, Word<16> word) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(word.parts[0]),
               "r"(word.parts[1]), "r"(word.parts[2]), "r"(word.parts[3])
               : "memory");
}

// A barrier for the whole cluster, which also shows new `Barrier`s to it and to TMA.
template <int BLOCKS>
INLINE void meet() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (BLOCKS == 1) __syncthreads();
  if constexpr (BLOCKS > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

INLINE void start_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Call it on totals that the first wgmma will overwrite. Before CUDA 12.9, ptxas runs each wgmma
// alone if their registers were never written (C7515). Later ones need not spend the time.
template <typename Totals>
INLINE void define_registers(Totals& totals) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  totals = {};
#endif
}

// Keeps the compiler from moving a use of these registers across a wait.
template <int N>
INLINE void pin(Array<float, N>& totals) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(totals[i])::"memory");
}

// A lane's totals lie in pairs: [4 * j + 2 * i] starts one in row `lane / 4 + 8 * i` of its warp's
// 16, at column `8 * j + lane % 4 * 2`.
template <int N>
INLINE Array<float, 2> pair_at(const Array<float, N>& totals, int i, int j) {
  return {{totals[4 * j + 2 * i], totals[4 * j + 2 * i + 1]}};
}

// Lane q of four neighbours gets item q of each.
template <typename T>
INLINE Array<T, 4> transposed_in_fours(Array<T, 4> items) {
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const int bit = 1 + n / 2, low = n % 2 * (3 - bit), high = low + bit;
    const bool is_high = lane_id() & bit;
    const T kept = is_high ? items[high] : items[low];
    const T got = shuffle_xor(is_high ? items[low] : items[high], bit);
    items[low] = is_high ? got : kept;
    items[high] = is_high ? kept : got;
  }
  return items;
}

INLINE float rounded_to_tf32(float value) {
  u32 bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bit_cast<float>(bits);
}

// A box of 64 rows, 128 bytes deep, as it comes from a `TensorMap`. Boxes lie one after another.
constexpr u32 BOX_BYTES = 8 << 10, STEPS_PER_BOX = 4;

// What wgmma is told of one step along the depth of the boxes that start at `address`.
template <bool BY_DEPTH>
INLINE u64 describe(u32 address, int step) {
  constexpr u64 SWIZZLE_128 = u64(1) << 62, NEXT_8_LINES = u64(1024 / 16) << 32;
  constexpr u64 NEXT_64_ROWS = u64(BY_DEPTH ? 1 : BOX_BYTES / 16) << 16;
  return SWIZZLE_128 | NEXT_8_LINES |
         (NEXT_64_ROWS + (address & 0x3ffff) / 16 + step * (BY_DEPTH ? 32 : 2048) / 16);
}

// The same for rows that lie unswizzled in planes, each with 16 bytes of every row. Of the eights
// of rows in a plane, every `step`th is taken.
INLINE u64 describe_planes(u32 address, u32 plane_bytes, u32 step) {
  return u64(step * 128 / 16) << 32 | (plane_bytes / 16 << 16) + (address & 0x3ffff) / 16;
}

INLINE u64 moved(u64 description, u32 bytes) {
  return description >> 32 << 32 | u32(description) + bytes / 16;
}
