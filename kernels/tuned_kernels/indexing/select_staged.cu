// Selects along a contiguous dimension, where a plain gather would fetch a whole sector from L2 for
// each element. A block copies a few source rows to shared memory and picks from them there, so
// memory sees only dense reads and writes. A thread stores PACK consecutive picks at once, and uses
// each index that it reads for several rows.
#include "bounds.cuh"
#include "layout.cuh"
#include "packs.cuh"
#include "shared.cuh"

// Dimension 0 is the selected one, and dimension 1 the row. `tiles` counts them in blocks, each of
// which makes `share` picks from rows that are `staged`, in words. `in` is seen as words too, and
// `out` as elements. A block's threads form rows of `lanes`, a power of two.
template <int THREADS, int PACK, typename Offset, typename Dims, typename Out, typename In,
          typename Index>
__global__ void __launch_bounds__(THREADS)
    select_staged(Dims tiles, Shape<Offset, 2> staged, Offset share, Offset picks, Offset height,
                  u32 lanes, Out out, In in, Index index, Bounds bounds) {
  using Element = typename Out::Element;
  constexpr int UNROLL = PACK < 8 ? 8 / PACK : 1;
  const auto least = [](Offset a, Offset b) { return a < b ? a : b; };

  auto corner = tiles.unravel(blockIdx.x);
  const Offset begin = corner[0] * share;
  const Offset end = least(begin + share, picks);
  corner[0] = 0;
  corner[1] *= staged.sizes[1].value;
  const u32 rows = least(staged.sizes[1].value, height - corner[1]);

  auto* shared_words = dynamic_shared<typename In::Element>();
  const auto* source = in.address(corner);
#pragma unroll 4
  for (u32 word = threadIdx.x; word < rows * staged.sizes[0].value; word += THREADS) {
    const auto position = staged.unravel(word);
    stage(shared_words + word, source + (position[1] * in.strides[1] + position[0]));
  }
  await_staged();

  const u32 width = bounds.size, step = lanes * PACK;
  const u32 first_row = threadIdx.x / lanes, row_step = THREADS / lanes;
  Element* target = out.address(corner);
  for (Offset first = begin + threadIdx.x % lanes * PACK; first < end; first += UNROLL * step) {
    // Past the end, a thread reads its first pack again, which keeps the loads free of branches.
    const auto given = unrolled<UNROLL * PACK>([&](int i) -> i64 {
      const Offset pack = first + i / PACK * step;
      return index.read({{(pack < end ? pack : first) + i % PACK}});
    });
    const auto columns = unrolled<UNROLL * PACK>(
        [&](int i) { return bounds.contain(given[i]) ? u32(given[i]) : width; });

    for (u32 row = first_row; row < rows; row += row_step) {
      const Element* shared_row = dynamic_shared<Element>() + row * width;
      const auto packs = unrolled<UNROLL>([&](int u) {
        return unrolled<PACK>([&](int i) {
          const u32 column = columns[u * PACK + i];
          return column < width ? shared_row[column] : Element{};
        });
      });
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const Offset pack = first + u * step;
        if (pack < end) store_pack(target + (row * out.strides[1] + pack), packs[u]);
      }
    }
#pragma unroll
    for (int i = 0; i < UNROLL * PACK; ++i) {
      if (columns[i] == width) bounds.report(given[i]);
    }
  }
}
