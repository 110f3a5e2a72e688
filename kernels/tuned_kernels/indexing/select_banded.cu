// Gathers rows one column band at a time. A band of the whole source fits in L2, so a row that is
// picked again comes from the cache and not from memory. A thread moves one word of ROWS rows.
#include "select_tile.cuh"

// `tiles` counts runs of output rows, then bands, then the other dimensions: blocks start in that
// order, so they finish one band before they begin the next.
template <int THREADS, int LANES, int ROWS, bool STREAM, typename Dims, typename View,
          typename Index>
__global__ void __launch_bounds__(THREADS)
    select_banded(Dims tiles, typename Dims::Offset width, typename Dims::Offset picks, View out,
                  View in, Index index, Bounds bounds) {
  const auto started = tiles.unravel(blockIdx.x);
  auto tile = started;
  tile[0] = started[1];
  tile[1] = started[0];
  const auto in_order = [](typename Dims::Offset n) { return n; };
  select_tile<THREADS, LANES, ROWS, STREAM>(tile, width, picks, in_order, out, in, index, bounds);
}
