// Any product, straight from global memory: a thread totals RUN neighbouring results of one row.
//
// Tiles would be mostly empty for a batch of tiny matrices. Here each is a few threads' work, which
// share its elements through L1.
#include "sinks.cuh"

// `runs` has the dimensions n / RUN, m and batch.
template <int RUN, int UNROLL, typename Sizes, typename A, typename B, typename Ring, typename Sink,
          typename Offset = typename Sizes::Offset>
__global__ void __launch_bounds__(256)
    product_directly(Sizes sizes, A a, B b, Ring ring, Sink sink, Shape<Offset, 4> runs) {
  using Value = typename Ring::Value;
  const Offset number = Offset(blockIdx.x) * blockDim.x + threadIdx.x, depth = sizes.k;
  if (number >= runs.count) return;
  const auto at = runs.unravel(number);
  const auto row = a.row(at[2], at[1]);
  const auto column = b.row(at[2], at[0] * RUN);

  auto totals = unrolled<RUN>([](int) { return no_terms<Ring>(); });
#pragma unroll 1
  for (Offset k = 0; k < depth; k += UNROLL) {
    const auto left = unrolled<UNROLL>(
        [&](int u) { return a.template read<1>(row, a.depth(k + u), k + u < depth); });
    const auto right = unrolled<UNROLL>(
        [&](int u) { return b.template read<RUN>(column, b.depth(k + u), k + u < depth); });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Value factor = A::template values<Value>(left[u])[0];
      const auto others = B::template values<Value>(right[u]);
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        if (k + u < depth) totals[j] = Ring::combine(totals[j], ring.term(factor, others[j]));
      }
    }
  }
  sink.store(sizes, Job<Offset>{at[2]}, at[1], at[0] * RUN, totals);
}
