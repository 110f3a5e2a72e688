// Sums each bin's weights in a fixed order, given the input stably sorted with its positions.
// Chunks of the sorted list that lie within one bin are summed first, each by a warp, so that a bin
// which holds most of the input is not left to a few threads.
#include "collectives.cuh"
#include "layout.cuh"

constexpr u32 CHUNK = 512;

// This lane's share of term(begin) + ... + term(end - 1), among LANES.
template <int LANES, typename T, typename Term>
INLINE T partial_sum(u64 begin, u64 end, Term term) {
  T sum = 0;
#pragma unroll 4
  for (u64 n = begin + threadIdx.x % LANES; n < end; n += LANES) sum += convert<T>(term(n));
  return sum;
}

template <int THREADS, typename T, typename Key, typename Position, typename Weights>
__global__ void __launch_bounds__(THREADS)
    sum_chunks(const Key* keys, const Position* positions, u64 count, Weights weights, T* chunks) {
  const u64 chunk = u64(blockIdx.x) * (THREADS / WARP) + warp_id();
  const u64 begin = chunk * CHUNK, end = begin + CHUNK;
  if (end > count || keys[begin] != keys[end - 1]) return;
  const auto weight = [&](u64 n) { return weights.read({{u64(positions[n])}}); };
  const T sum = warp_reduce<Sum>(partial_sum<WARP, T>(begin, end, weight));
  if (lane_id() == 0) chunks[chunk] = sum;
}

template <typename Key>
INLINE u64 keys_below(const Key* keys, u64 count, u64 bin) {
  u64 low = 0, high = count;
  while (low < high) {
    const u64 middle = (low + high) / 2;
    if (u64(keys[middle]) < bin) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// LANES threads sum a bin: its entries before its first whole chunk, the chunks, and the rest.
template <int THREADS, int LANES, typename T, typename Key, typename Position, typename Weights>
__global__ void __launch_bounds__(THREADS)
    sum_bins(const Key* keys, const Position* positions, u64 count, Weights weights,
             const T* chunks, T* out, u64 bins) {
  const u64 bin = (u64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  const u64 begin = keys_below(keys, count, bin), end = keys_below(keys, count, bin + 1);
  const u64 first = (begin + CHUNK - 1) / CHUNK, last = end / CHUNK;
  const auto weight = [&](u64 n) { return weights.read({{u64(positions[n])}}); };

  T sum = partial_sum<LANES, T>(begin, first < last ? first * CHUNK : end, weight);
  if (first < last) {
    sum += partial_sum<LANES, T>(first, last, [&](u64 chunk) { return chunks[chunk]; });
    sum += partial_sum<LANES, T>(last * CHUNK, end, weight);
  }
  sum = warp_reduce<Sum, LANES>(sum);
  if (bin < bins && threadIdx.x % LANES == 0) out[bin] = sum;
}
