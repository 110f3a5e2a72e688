// Combines each item of the source into its place in the target, atomically and in no fixed order.
// A thread moves UNROLL items, each an element or a word of up to 16 bytes of a contiguous row.
#include "scatter_values.cuh"

template <int THREADS, int UNROLL, bool STREAM, typename Combiner, typename Dims, typename Target,
          typename Source, typename... Lookups>
__global__ void __launch_bounds__(THREADS)
    scatter_atomic(Dims shape, Target target, Source source, Lookups... lookups) {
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

// Turns sums into means. `counts` is dense, in the order of `shape`, and leaves out the `own` value
// with which a sum may have begun.
template <int THREADS, typename Total, typename Count, typename Dims, typename Target>
__global__ void __launch_bounds__(THREADS)
    divide_by_counts(Dims shape, Target target, const Count* counts, u32 own) {
  const Share<THREADS, 1, Dims> share{shape};
  if (!share.has(0) || counts[share.first] == 0) return;
  auto& sum = *target.address(share.position(0));
  const Total mean = mean_of(convert<Total>(sum), i64(counts[share.first]) + own);
  sum = convert<typename Target::Element>(mean);
}
