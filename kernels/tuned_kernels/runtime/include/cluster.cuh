// Totals across the blocks of a cluster, through one another's shared memory. It needs Hopper.
#pragma once

#include "bits.cuh"
#include "collectives.cuh"

// Every thread makes one, at the kernel's start, and then calls `total` at least once.
//
// A block posts its value into each block's mailbox, and waits on its own for the bytes to arrive.
// That is one trip, where a cluster barrier would take two and flush the L1. Two mailboxes take
// turns, so a block barrier must stand between two calls.
template <typename T>
class Cluster {
 public:
  INLINE explicit Cluster(u32 blocks) : blocks(blocks) {
#ifdef __CUDA_ARCH__
    if (threadIdx.x == 0) {
      for (int box = 0; box < 2; ++box) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&mailbox(box).arrival))
                     : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  // All of a block's threads pass the same value, and all blocks get the same bits.
  template <typename Op>
  INLINE T total(T own) {
    const auto* posted = exchange(own);
    T total = Op::template identity<T>();
#pragma unroll
    for (u32 block = 0; block < MOST_BLOCKS; ++block) {
      if (block < blocks) total = Op::combine(total, bit_cast<T>(Bits(posted[block])));
    }
    return total;
  }

 private:
  using Bits = BitsOfSize<sizeof(T)>;
  static constexpr u32 MOST_BLOCKS = 8;

  u32 blocks, turn = 0;

#ifdef __CUDA_ARCH__
  struct Mailbox {
    u64 arrival, posted[MOST_BLOCKS];
  };

  static INLINE Mailbox& mailbox(u32 box) {
    __shared__ Mailbox shared_mailboxes[2];
    return shared_mailboxes[box];
  }

  static INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

  static INLINE u32 address_in(u32 block, const void* shared) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(block));
    return mapped;
  }

  INLINE const u64* exchange(T own) {
    if (turn == 0) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // All are set up.
    Mailbox& box = mailbox(turn % 2);
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(&box.arrival)),
          "r"(blocks * 8)
          : "memory");
    }
    if (threadIdx.x < blocks) {
      u32 rank;
      asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
              address_in(threadIdx.x, box.posted + rank)),
          "l"(u64(bit_cast<Bits>(own))), "r"(address_in(threadIdx.x, &box.arrival))
          : "memory");
    }
    for (u32 has_arrived = 0; !has_arrived;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(has_arrived)
          : "r"(address(&box.arrival)), "r"(turn / 2 % 2)
          : "memory");
    }
    ++turn;
    return box.posted;
  }
#else
  INLINE const u64* exchange(T own) { return emulator_cluster_gather(bit_cast<Bits>(own)); }
#endif
};
