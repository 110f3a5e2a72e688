// The work of one block in the banded and inverted row gathers: it copies one band of columns,
// LANES words wide, for THREADS / LANES * ROWS consecutive entries of a list of output rows.
// Dimension 0 is the column and dimension 1 the output row.
#pragma once

#include "bounds.cuh"
#include "layout.cuh"
#include "packs.cuh"

// `tile` is the block's position, counted in bands and in runs of the list. `target(n)` is the nth
// entry of the list, which has `picks` entries.
template <int THREADS, int LANES, int ROWS, bool STREAM, typename Offset, int RANK, typename View,
          typename Index, typename Target>
INLINE void select_tile(Array<Offset, RANK> tile, Offset width, Offset picks, Target target,
                        const View& out, const View& in, const Index& index, const Bounds& bounds) {
  const Offset column = tile[0] * LANES + threadIdx.x % LANES;
  const Offset first = (tile[1] * (THREADS / LANES) + threadIdx.x / LANES) * ROWS;
  if (column >= width || first >= picks) return;
  const auto in_row = [&](Offset row) {
    auto position = tile;
    position[0] = column;
    position[1] = row;
    return position;
  };

  // Past the end, threads read the last entry again, which keeps the loads free of branches.
  const auto targets = unrolled<ROWS>(
      [&](int r) -> Offset { return target(first + r < picks ? first + r : picks - 1); });
  const auto sources = unrolled<ROWS>([&](int r) -> i64 { return index.read({{targets[r]}}); });
  const auto repeats = [&](int r) { return r > 0 && sources[r] == sources[r - 1]; };
  const auto words = unrolled<ROWS>([&](int r) {
    typename View::Element word{};
    if (!repeats(r) && bounds.contain(sources[r])) word = *in.address(in_row(sources[r]));
    return word;
  });

  auto word = words[0];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (!repeats(r)) word = words[r];
    if (first + r < picks) store_final<STREAM>(out.address(in_row(targets[r])), word);
  }
  if (column > 0) return;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (!bounds.contain(sources[r])) bounds.report(sources[r]);
  }
}
