// The second pass over a mask. A block lists the set bits of its tile in shared memory, and then
// walks that list: stores are dense, and the work follows the number of elements selected.
#include "layout.cuh"
#include "masks_marks.cuh"
#include "packs.cuh"

// A thread expands one word of bits.
constexpr u32 THREADS = TILE_WORDS;

// Calls `store(n, fetch(flat))` for each marked element of the tile, the nth of the whole mask.
template <int UNROLL, typename Offset, typename Fetch, typename Store>
INLINE void compact_tile(Marks marks, Fetch fetch, Store store) {
  __shared__ u16 shared_places[TILE];
  u32 bits = marks.of_tile()[threadIdx.x];
  const u64 before = marks.offsets()[blockIdx.x];
  const auto listed = block_scan<Sum, THREADS>(u32(__popc(bits)));
  for (u32 n = listed.before; bits; bits &= bits - 1) {
    shared_places[n++] = threadIdx.x * 32 + __ffs(bits) - 1;
  }
  __syncthreads();

  for (u32 first = threadIdx.x; first < listed.total; first += UNROLL * THREADS) {
    // Past the end, a thread fetches its first entry again, which keeps the loads free of branches.
    const auto items = unrolled<UNROLL>([&](int u) {
      const u32 n = first + u * THREADS;
      return fetch(Offset(blockIdx.x) * TILE + shared_places[n < listed.total ? n : first]);
    });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (first + u * THREADS < listed.total) store(before + first + u * THREADS, items[u]);
    }
  }
}

template <int UNROLL, typename Dims, typename In, typename Out>
__global__ void __launch_bounds__(THREADS) compact_values(Dims shape, Marks marks, In in, Out out) {
  using Offset = typename Dims::Offset;
  compact_tile<UNROLL, Offset>(
      marks, [&](Offset flat) { return in.read(shape.unravel(flat)); },
      [&](Offset n, auto value) { *out.address({{n}}) = Out::resolve(value); });
}

// `out` has a row of `rank` coordinates, outermost first, for each marked element.
template <int UNROLL, typename Dims>
__global__ void __launch_bounds__(THREADS)
    compact_coordinates(Dims shape, Marks marks, u32 rank, i64* out, u64 row_stride,
                        u64 column_stride) {
  using Offset = typename Dims::Offset;
  const auto store = [&](u64 n, Offset flat) {
    const auto position = shape.unravel(flat);
#pragma unroll
    for (int d = 0; d < sizeof(position) / sizeof(Offset); ++d) {
      if (d < rank) out[n * row_stride + (rank - 1 - d) * column_stride] = position[d];
    }
  };
  compact_tile<UNROLL, Offset>(marks, [](Offset flat) { return flat; }, store);
}
