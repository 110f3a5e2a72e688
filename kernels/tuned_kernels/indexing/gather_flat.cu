// out[p] = in[the place that the indices name at p], in the output's memory order. A thread moves
// UNROLL items, each an element or a word of up to 16 bytes of a contiguous row.
//
// It finds all its places first, and then fetches them in `bands` sweeps, each over `band` items of
// the source. The threads that are resident together so keep to a part that fits in L2, and each
// line that they fetch serves many of them.
#include "lookup.cuh"

template <int THREADS, int UNROLL, bool STREAM, typename Dims, typename Out, typename In,
          typename... Lookups>
__global__ void __launch_bounds__(THREADS)
    gather_flat(Dims shape, u32 bands, typename Dims::Offset band, Out out, In in,
                Lookups... lookups) {
  const Share<THREADS, UNROLL, Dims> share{shape};
  const auto offsets =
      unrolled<UNROLL>([&](int u) { return locate<STREAM>(in, share.position(u), lookups...); });

  Array<typename In::Element, UNROLL> items{};
#pragma unroll 1
  for (u32 sweep = 0; sweep < bands; ++sweep) {
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      if (offsets[u] - sweep * band < band) items[u] = in.data[offsets[u]];
    }
  }

#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (!share.has(u)) break;
    store_once<STREAM>(out.address(share.position(u)), Out::resolve(In::resolve(items[u])));
  }
  share.report(offsets, lookups...);
}
