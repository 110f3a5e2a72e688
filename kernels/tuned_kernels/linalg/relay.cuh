// Blocks that hand a factorisation on to one another within one launch. See `relays.py`.
//
// A task makes one part of a result. It keeps that part in registers, and takes in each earlier
// part as soon as that is announced, so only the last of them lies on the critical path. Tasks are
// drawn in order and wait only for earlier ones, which running blocks hold.
#pragma once

#include "collectives.cuh"
#include "matrix.cuh"
#include "shared.cuh"

// Counts the finished links of a chain, which finish in order. The whole block makes each call.
class Progress {
 public:
  INLINE explicit Progress(int* counter) : counter(counter) {}

  // It is a barrier too.
  INLINE void await(int links) {
    if (threadIdx.x == 0 && seen < links) {
      while ((seen = read()) < links) __nanosleep(20);
    }
    __syncthreads();
  }

  INLINE void announce(int links) const {
    __syncthreads();
    if (threadIdx.x) return;
#ifdef __CUDA_ARCH__
    asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(counter), "r"(links) : "memory");
#else
    *counter = links;
#endif
  }

 private:
  int* counter;
  int seen = 0;

  INLINE int read() const {
#ifdef __CUDA_ARCH__
    int links;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(links) : "l"(counter) : "memory");
    return links;
#else
    return *counter;
#endif
  }
};

template <int RANK>
struct Relay {
  // A cache line for each counter, so that those who poll one do not hold up another.
  static constexpr int SPACING = 32;

  Span<RANK> span;
  int* counters;  // Zeroed: the tickets that were drawn, and then each matrix's chains.
  int chains, tasks;

  struct Ticket {
    Position<RANK> at;
    int matrix, task;
  };

  // The matrices take turns, so that in a batch few tasks have to wait. A ticket stays in shared
  // memory, as a task has no registers to spare.
  INLINE const Ticket& draw() const {
    __shared__ Ticket shared_ticket;
    __syncthreads();
    if (threadIdx.x == 0) {
      const u32 drawn = atomicAdd(counters, 1), count = span.shape.count;
      shared_ticket = {span[drawn % count], int(drawn % count), int(drawn / count)};
    }
    __syncthreads();
    return shared_ticket;
  }

  INLINE Progress progress(int matrix, int chain = 0) const {
    return Progress(counters + (1 + i64(matrix) * chains + chain) * SPACING);
  }
};

// Neighbours in memory, which move 16 bytes at a time.
template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Run : Array<T, N> {};
