// Gathers rows that do not divide into 16-byte words, into a dense output that as a whole does. A
// thread joins narrower words from at most two source rows into each 16-byte store, and makes
// UNROLL such stores, THREADS apart. Dimension 0 is the column and dimension 1 the output row.
#include "bounds.cuh"
#include "layout.cuh"
#include "packs.cuh"

template <int THREADS, int UNROLL, bool STREAM, typename Dims, typename In, typename Index>
__global__ void __launch_bounds__(THREADS)
    select_joined(Dims shape, typename In::Element* out, In in, Index index, Bounds bounds) {
  using Offset = typename Dims::Offset;
  using Part = typename In::Element;
  constexpr int PARTS = 16 / sizeof(Part);

  const Offset first = Offset(blockIdx.x) * (THREADS * UNROLL) + threadIdx.x;
  const auto start = [&](int u) { return (first + u * THREADS) * PARTS; };
  // Each store's first word and its last, which past the end are the output's last.
  const auto ends = unrolled<2 * UNROLL>([&](int n) {
    const Offset flat = start(n / 2) + n % 2 * (PARTS - 1);
    return shape.unravel(flat < shape.count ? flat : shape.count - 1);
  });
  const auto rows = unrolled<2 * UNROLL>([&](int n) -> i64 { return index.read({{ends[n][1]}}); });
  const auto sources = unrolled<2 * UNROLL>([&](int n) -> const Part* {
    auto position = ends[n];
    position[1] = rows[n];
    return in.address(position);
  });

  const auto packs = unrolled<UNROLL>([&](int u) {
    const int head = 2 * u, tail = head + 1;
    const Offset in_first_row = shape.sizes[0].value - ends[head][0];
    const bool has_head = bounds.contain(rows[head]);
    const bool has_tail = bounds.contain(rows[tail]) && start(u) + PARTS <= shape.count;
    return unrolled<PARTS>([&](int i) {
      const bool is_head = i < in_first_row;
      const Part* part = (is_head ? sources[head] : sources[tail] - (PARTS - 1)) + i;
      return (is_head ? has_head : has_tail) ? *part : Part{};
    });
  });

#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (start(u) + PARTS <= shape.count) {
      store_final<STREAM>(reinterpret_cast<Word<16>*>(out + start(u)),
                          bit_cast<Word<16>>(packs[u]));
    } else {
#pragma unroll
      for (int i = 0; i < PARTS; ++i) {
        if (start(u) + i < shape.count) out[start(u) + i] = packs[u][i];
      }
    }
  }
#pragma unroll
  for (int n = 0; n < 2 * UNROLL; ++n) {
    if (!bounds.contain(rows[n])) bounds.report(rows[n]);
  }
}
