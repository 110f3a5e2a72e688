// Reduces a tensor of integers to the one number that decides the size of a result. Threads stride
// over the whole tensor, and block b leaves its share in tallies[b]. Where there are several
// blocks, one more launch reduces their shares.
#include "collectives.cuh"
#include "layout.cuh"

// The largest number, or -1 if all are negative.
struct Largest {
  template <typename T>
  static INLINE T identity() {
    return -1;
  }
  static INLINE i64 combine(i64 a, i64 b) { return a > b ? a : b; }
};

// The sum of some lengths, or the least of them if that is negative. A sum that overflows stays at
// the largest number, which no allocation can meet.
struct TotalLength : Sum {
  static INLINE i64 combine(i64 a, i64 b) {
    constexpr i64 MOST = ~0ull >> 1;
    if (a < 0 || b < 0) return a < b ? a : b;
    return a > MOST - b ? MOST : a + b;
  }
};

template <typename Op, int THREADS, typename Dims, typename In>
__global__ void __launch_bounds__(THREADS) tally(Dims shape, In in, i64* tallies) {
  using Offset = typename Dims::Offset;
  i64 share = Op::template identity<i64>();
  for (Offset flat = blockIdx.x * THREADS + threadIdx.x; flat < shape.count;
       flat += gridDim.x * THREADS) {
    share = Op::combine(share, in.read(shape.unravel(flat)));
  }
  share = block_reduce<Op, THREADS>(share);
  if (threadIdx.x == 0) tallies[blockIdx.x] = share;
}
