// out[..., i, ...] = in[..., index[i], ...], in the output's memory order. A thread moves UNROLL
// items, THREADS apart. An item is an element, or a word of up to 16 bytes of a contiguous row.
// All three tensors are viewed with the output's shape: `index` has a stride only along the
// selected dimension, and `in` only along the others.
#include "bounds.cuh"
#include "layout.cuh"
#include "packs.cuh"

template <int THREADS, int UNROLL, bool STREAM, typename Dims, typename Out, typename In,
          typename Index>
__global__ void __launch_bounds__(THREADS)
    select_flat(Dims shape, Out out, In in, Index index, typename Dims::Offset row_stride,
                Bounds bounds) {
  using Offset = typename Dims::Offset;
  const Offset first = Offset(blockIdx.x) * (THREADS * UNROLL) + threadIdx.x;
  // Past the end, threads read the last item again, which keeps the loads free of branches.
  const auto positions = unrolled<UNROLL>([&](int u) {
    const Offset flat = first + u * THREADS;
    return shape.unravel(flat < shape.count ? flat : shape.count - 1);
  });
  const auto rows = unrolled<UNROLL>([&](int u) -> i64 { return index.read(positions[u]); });
  const auto items = unrolled<UNROLL>([&](int u) {
    typename In::Element item{};
    if (bounds.contain(rows[u])) item = in.address(positions[u])[Offset(rows[u]) * row_stride];
    return item;
  });
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (first + u * THREADS >= shape.count) return;
    store_final<STREAM>(out.address(positions[u]), Out::resolve(In::resolve(items[u])));
    if (!bounds.contain(rows[u])) bounds.report(rows[u]);
  }
}
