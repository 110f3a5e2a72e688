// The order in which a product's tiles are taken.
#pragma once

#include "sinks.cuh"

template <typename Offset>
struct Tile {
  Job<Offset> job;
  Offset row, column, begin, end;
};

// Tiles run down a band of `band` rows of tiles before they move right. Blocks that run together
// then cover a near square, and find most of their operands in L2.
template <typename Offset>
struct TileOrder {
  Offset split_depth;
  Divisor<u32> per_matrix, per_band, splits;
  u32 count, band, rows;

  template <int ROWS, int COLUMNS>
  INLINE Tile<Offset> tile(u32 number, Offset depth) const {
    const u32 job = per_matrix.divide(number), in_matrix = number - job * per_matrix.value;
    const u32 bands = per_band.divide(in_matrix), in_band = in_matrix - bands * per_band.value;
    const u32 top = bands * band, height = rows - top < band ? rows - top : band;
    const u32 batch = splits.divide(job), split = job - batch * splits.value;
    const Offset begin = split * split_depth;
    return {{batch, split},
            Offset(top + in_band % height) * ROWS,
            Offset(in_band / height) * COLUMNS,
            begin,
            depth - begin < split_depth ? depth : begin + split_depth};
  }
};
