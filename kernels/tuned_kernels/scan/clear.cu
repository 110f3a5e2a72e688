// Zeroes the counters and cells that the blocks of a later kernel share.
#include "base.cuh"

template <int THREADS>
__global__ void __launch_bounds__(THREADS) clear_words(u64* words, u64 count) {
  const u64 word = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (word < count) words[word] = 0;
}
