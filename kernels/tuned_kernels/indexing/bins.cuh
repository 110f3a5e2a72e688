// What histograms share: striding over a vector, and a block's private bins in shared memory.
#pragma once

#include "layout.cuh"
#include "packs.cuh"
#include "shared.cuh"

// Stands in for the weights when there are none.
struct Ones {
  u64 unused;
  INLINE u32 read(const Array<u64, 1>&) const { return 1; }
};

// Calls `visit(element, weight)` for each element of a vector.
template <int THREADS, int PACK, typename In, typename Weights, typename Visit>
INLINE void for_each_element(const In& in, const Weights& weights, u64 count, Visit visit) {
  constexpr u32 UNROLL = 4, PER_ROUND = THREADS * PACK, TILE = UNROLL * PER_ROUND;
  const u64 tiles = count / TILE;
  for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const auto at = [&](int u) { return tile * TILE + u * PER_ROUND + threadIdx.x * PACK; };
    const auto packs =
        unrolled<UNROLL>([&](int u) { return load_pack<PACK>(in.address({{at(u)}})); });
    const auto amounts =
        unrolled<UNROLL * PACK>([&](int i) { return weights.read({{at(i / PACK) + i % PACK}}); });
#pragma unroll
    for (int i = 0; i < UNROLL * PACK; ++i)
      visit(In::resolve(packs[i / PACK][i % PACK]), amounts[i]);
  }
  const u64 first = tiles * TILE + blockIdx.x * THREADS + threadIdx.x;
  for (u64 at = first; at < count; at += gridDim.x * THREADS) {
    visit(in.read({{at}}), weights.read({{at}}));
  }
}

template <int THREADS, typename Private>
INLINE Private* zeroed_private_bins(u32 bins) {
  Private* shared_bins = dynamic_shared<Private>();
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) shared_bins[bin] = 0;
  __syncthreads();
  return shared_bins;
}

template <int THREADS, typename Private, typename T>
INLINE void flush(const Private* shared_bins, u32 bins, T* out) {
  __syncthreads();
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) {
    if (shared_bins[bin] != 0) atomicAdd(out + bin, T(shared_bins[bin]));
  }
}
