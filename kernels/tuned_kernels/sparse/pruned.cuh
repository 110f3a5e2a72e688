// A 2:4 matrix: of each group of four elements along a row it keeps two, and their positions.
//
// The positions lie as the tensor cores read them. A patch of 16 rows by 64 columns has a word for
// each lane. Its low half is for row `lane / 4` and its high half for the eighth row below that.
// A half has the four groups from column `lane % 4 * 16` on, and a group two positions of two bits.
#pragma once

#include "matrix.cuh"
#include "packs.cuh"

constexpr int PATCH_ROWS = 16, PATCH_DEPTH = 64;
// The tensor cores need valid positions even where all values are zeros.
constexpr u32 PADDING_WORD = 0x44444444;

// The positions in the four groups from column `16 * sixteenth` on.
template <typename Positions>
INLINE u32 positions_of(const Positions& positions, u64 row, u64 sixteenth) {
  const u64 word = sixteenth / 4 * WARP + row % 8 * 4 + sixteenth % 4;
  return u32(positions.read({row / PATCH_ROWS, word})) >> (row & 8) * 2 & 0xffff;
}

// The column of a row's value number `kept`, given the `positions_of` its eight.
INLINE u64 column_of(u64 kept, u32 positions) {
  return kept / 2 * 4 + (positions >> kept % 8 * 2 & 3);
}

// Writes two neighbours of a dense result, as far as they are inside it.
template <typename T>
INLINE void store_pair(T* out, u32 rows, u32 columns, u32 row, u32 column, float left,
                       float right) {
  if (row >= rows || column >= columns) return;
  T* const to = out + u64(row) * columns + column;
  const Array<T, 2> pair = {{convert<T>(left), convert<T>(right)}};
  if (columns % 2 == 0) return store_pack(to, pair);
  to[0] = pair[0];
  if (column + 1 < columns) to[1] = pair[1];
}

// Tiles run down a band before they move right, so that blocks that run together share operands.
struct PrunedSizes {
  u32 rows, columns, depth;
  u32 down, across, band;  // In tiles.

  INLINE Array<u32, 2> tile(u32 number) const {
    const u32 top = number / (band * across) * band, in_band = number % (band * across);
    const u32 height = down - top < band ? down - top : band;
    return {{top + in_band % height, in_band / height}};
  }

  // This lane's word of a patch, or null beyond the matrix.
  INLINE const u32* word(const u32* positions, u32 row, u32 k) const {
    const u64 patch =
        u64(row / PATCH_ROWS) * ((depth + PATCH_DEPTH - 1) / PATCH_DEPTH) + k / PATCH_DEPTH;
    return row < rows && k < depth ? positions + patch * WARP + threadIdx.x % WARP : nullptr;
  }
};
