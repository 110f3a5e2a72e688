// Sorting networks over entries in registers. Their cost does not depend on the data.
#pragma once

#include "team.cuh"

constexpr int log2_of(int n) { return n > 1 ? 1 + log2_of(n / 2) : 0; }

// Batcher's odd-even merge sort, which has fewer comparisons than the bitonic one.
template <typename T, int N>
INLINE void sort_own(Array<T, N>& own) {
  constexpr int LEVELS = log2_of(N);
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) {
#pragma unroll
    for (int step = 0; step < LEVELS; ++step) {
      if (step > level) continue;
      const int run = 1 << level, gap = run >> step;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool is_lower = bool(i & gap) == (step > 0) && (i ^ (i + gap)) < 2 * run;
        if (is_lower) put_in_order(own[i], own[i + gap]);
      }
    }
  }
}

// Sorts a bitonic sequence: one that rises and falls, from wherever it is read.
template <typename T, int N>
INLINE void merge_own(Array<T, N>& own) {
#pragma unroll
  for (int gap = N / 2; gap > 0; gap /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!(i & gap)) put_in_order(own[i], own[i + gap]);
    }
  }
}

// Shared memory with a shelf of N entries for each thread. A gap after each keeps the threads of a
// warp in different banks, whether each reads its own shelf or all read one.
template <typename T, int N>
struct Shelves {
  T* first;

  INLINE T* of(u32 thread) const { return first + thread * (N + 1); }
  INLINE Shelves from(u32 thread) const { return {of(thread)}; }

  INLINE void store(u32 thread, const Array<T, N>& own) const {
#pragma unroll
    for (int i = 0; i < N; ++i) of(thread)[i] = own[i];
  }

  INLINE auto key(u32 rank) const { return first[rank + rank / N].key(); }
  INLINE auto place(u32 rank) const { return first[rank + rank / N].place(); }
};

// Pairs each entry with one of thread `threadIdx.x ^ partner`, the last with the first if MIRRORED,
// and keeps the lesser or the greater.
template <bool MIRRORED, typename T, int N>
INLINE void trade(Array<T, N>& own, u32 partner, bool keeps_greater, Shelves<T, N> shelves) {
  const auto keep = [&](int i, T other) {
    own[i] = (other < own[i]) != keeps_greater ? other : own[i];
  };
  if (partner < WARP) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int j = N - 1 - i;
      const T from_i = shuffle_xor(own[i], partner), from_j = shuffle_xor(own[j], partner);
      keep(i, MIRRORED ? from_j : from_i);
      keep(j, MIRRORED ? from_i : from_j);
    }
  } else {
    shelves.store(threadIdx.x, own);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i)
      keep(i, shelves.of(threadIdx.x ^ partner)[MIRRORED ? N - 1 - i : i]);
    __syncthreads();
  }
}

// A bitonic sort of a team's entries, after which lane 0 has the least N, and so on. The loops over
// lanes stay loops: one kernel then serves every team, and it fits in the instruction cache.
template <typename T, int N>
INLINE void sort_across(Array<T, N>& own, Lanes team, Shelves<T, N> shelves) {
  sort_own(own);
#pragma unroll 1
  for (u32 run = 1; run < team.lanes; run *= 2) {
    trade<true>(own, 2 * run - 1, team.lane & run, shelves);
#pragma unroll 1
    for (u32 gap = run / 2; gap > 0; gap /= 2) trade<false>(own, gap, team.lane & gap, shelves);
    merge_own(own);
  }
}

// The entries at `first` and at each `step` after it. Past the row's end its last element is read
// again and dropped, so that no load waits for a branch.
template <typename T, int N, typename Row>
INLINE Array<T, N> load_entries(const Row& row, u32 width, u32 first, u32 step) {
  return unrolled<N>([&](int i) {
    const u32 place = first + i * step;
    const T entry = T::of(row.key(lesser(place, width - 1)), place);
    return place < width ? entry : T::last();
  });
}
