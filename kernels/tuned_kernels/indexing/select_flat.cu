// out[..., i, ...] = in[..., index[i], ...], in the output's memory order. A thread moves UNROLL
// items, THREADS apart. An item is an element, or a word of up to 16 bytes of a contiguous row.
// All three tensors are viewed with the output's shape: `index` has a stride only along the
// selected dimension, and `in` only along the others.
#include "lookup.cuh"

template <int THREADS, int UNROLL, bool STREAM, typename Dims, typename Out, typename In,
          typename Index>
__global__ void __launch_bounds__(THREADS)
    select_flat(Dims shape, Out out, In in, Index index, typename Dims::Offset row_stride,
                Bounds bounds) {
  using Offset = typename Dims::Offset;
  const Share<THREADS, UNROLL, Dims> share{shape};

  const auto positions = unrolled<UNROLL>([&](int u) { return share.position(u); });
  const auto rows = unrolled<UNROLL>([&](int u) -> i64 { return index.read(positions[u]); });
  const auto items = unrolled<UNROLL>([&](int u) {
    typename In::Element item{};
    if (bounds.contain(rows[u])) item = in.address(positions[u])[Offset(rows[u]) * row_stride];
    return item;
  });
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (!share.has(u)) return;
    store_final<STREAM>(out.address(positions[u]), Out::resolve(In::resolve(items[u])));
    if (!bounds.contain(rows[u])) bounds.report(rows[u]);
  }
}
