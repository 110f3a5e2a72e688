// Combines each item of the source into its place in the target, atomically and in no fixed order.
// A thread moves UNROLL items, each an element or a word of up to 16 bytes of a contiguous row.
#include "dependent_launch.cuh"
#include "scatter_values.cuh"

template <int THREADS, int UNROLL, bool STREAM, typename Combiner, typename Dims, typename Target,
          typename Source, typename... Lookups>
__global__ void __launch_bounds__(THREADS)
    scatter_atomic(Dims shape, Target target, Source source, Lookups... lookups) {
  take_turn();
  const Share<THREADS, UNROLL, Dims> share{shape};
  if (!share.has(0)) return;
  const auto offsets = unrolled<UNROLL>(
      [&](int u) { return locate<STREAM>(target, share.position(u), lookups...); });
  const auto items =
      unrolled<UNROLL>([&](int u) { return source.template item<STREAM>(share.position(u)); });
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (share.has(u) && offsets[u] != NOWHERE<typename Dims::Offset>) {
      Combiner::into(target.data + offsets[u], items[u]);
    }
  }
  share.report(offsets, lookups...);
}
