// Hopper's asynchronous machinery: barriers in shared memory, the copy engine, and wgmma's fences.
// Shared memory is named by its 32-bit address.
#pragma once

#include "base.cuh"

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

// Lets the copy engine see what this thread has written to shared memory.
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

// A barrier for the whole cluster, which also shows new `Barrier`s to it and to the copy engine.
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

// Keeps the compiler from moving a use of these registers across a wait.
template <int N>
INLINE void pin(Array<float, N>& totals) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(totals[i])::"memory");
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
