// Histograms by atomics. A few blocks per multiprocessor stride over the input, so that flushing
// their private bins from shared memory costs little.
// As a bin, a negative element is 2^63 or more.
#include "bins.cuh"
#include "collectives.cuh"

struct Highest {
  template <typename T>
  static INLINE T combine(T a, T b) {
    return a > b ? a : b;
  }
  template <typename T>
  static INLINE T identity() {
    return 0;
  }
};

// Finds the highest element, which sizes the result, and counts the first `bins` bins on the way.
// Most inputs have no others, and so are read only once. `survey` is the highest and then those.
template <int THREADS, int PACK, typename In>
__global__ void __launch_bounds__(THREADS) survey_bins(In in, u64 count, u32 bins, u64* survey) {
  u32* shared_bins = zeroed_private_bins<THREADS, u32>(bins);
  u64 highest = 0;
  for_each_element<THREADS, PACK>(in, Ones{}, count, [&](u64 bin, u32) {
    highest = Highest::combine(highest, bin);
    if (bin < bins) atomicAdd(shared_bins + bin, 1u);
  });
  flush<THREADS>(shared_bins, bins, survey + 1);
  highest = block_reduce<Highest, THREADS>(highest);
  if (threadIdx.x == 0) atomicMax(survey, highest);
}

// Starts the result from the `known` bins that the survey counted, and zeros.
template <int THREADS, typename T>
__global__ void __launch_bounds__(THREADS)
    begin_bins(T* out, u64 bins, const u64* counted, u64 known) {
  const u64 bin = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (bin < bins) out[bin] = bin < known ? T(counted[bin]) : T(0);
}

// Adds to the bins from `known` on.
template <int THREADS, typename T, typename In, typename Weights>
__global__ void __launch_bounds__(THREADS)
    add_to_global_bins(In in, Weights weights, u64 count, T* out, u64 bins, u64 known) {
  for_each_element<THREADS, 1>(in, weights, count, [&](u64 bin, auto weight) {
    if (bin >= known && bin < bins) atomicAdd(out + bin, convert<T>(weight));
  });
}

template <int THREADS, typename T, typename In, typename Weights>
__global__ void __launch_bounds__(THREADS)
    add_to_private_bins(In in, Weights weights, u64 count, T* out, u64 bins) {
  T* shared_bins = zeroed_private_bins<THREADS, T>(bins);
  for_each_element<THREADS, 1>(in, weights, count, [&](u64 bin, auto weight) {
    if (bin < bins) atomicAdd(shared_bins + bin, convert<T>(weight));
  });
  flush<THREADS>(shared_bins, bins, out);
}
