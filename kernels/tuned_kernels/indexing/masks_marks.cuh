// What the first pass over a mask leaves for the second, in one buffer: a bit for each element, in
// row-major order and in whole tiles, and then how many bits are set before each tile and in all.
#pragma once

#include "collectives.cuh"

constexpr u32 TILE = 8192, TILE_WORDS = TILE / 32;

// Both passes have a block for each tile.
struct Marks {
  u32* words;

  INLINE u32* of_tile() const { return words + u64(blockIdx.x) * TILE_WORDS; }
  INLINE u64* offsets() const {
    return reinterpret_cast<u64*>(words + u64(gridDim.x) * TILE_WORDS);
  }
};
