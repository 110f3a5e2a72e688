// How an operand's slices reach shared memory, as the swizzled boxes that wgmma reads.
#pragma once

#include "hopper.cuh"
#include "operands.cuh"

template <typename Source>
constexpr bool is_mapped = same_type<Source, TensorMap>;

// ROWS rows of an `Operand` of halves, which a warpgroup gathers 16 bytes at a time. So they may
// lie anywhere, as those of an image's overlapping view do. Eight lanes copy a line of a box.
template <int ROWS, bool BY_DEPTH, int BLOCKS, typename Source>
class Feed {
 public:
  static constexpr u32 MAPPED_BYTES = 0;

  // Rows past the end repeat the first. Their results are dropped.
  INLINE Feed(const Source& source, u32 matrix, u32 first, u32 end) : source(source) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const u32 row = first + (BY_DEPTH ? line() + LINES * i : 8 * word() + 64 * i);
      rows[i] = source.row(matrix, row < end ? row : 0);
    }
  }

  INLINE void load(u32 boxes, Barrier, u32 first, u32 end) const {
    const u32 to = boxes + line() * 128 + (word() ^ line() % 8) * 16;
    const auto depth_at = [&](u32 j) {
      return first + (BY_DEPTH ? 8 * word() : line() + LINES * j);
    };
    // A depth's place takes divisions, so the lanes that need the same ones share the work.
    const auto own = source.depth(depth_at(word() % DEPTHS));
#pragma unroll
    for (int j = 0; j < DEPTHS; ++j) {
      const auto depth = BY_DEPTH ? own : shuffle(own, lane_id() & ~7u | j);
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const bool is_there = depth_at(j) < end & source.has(rows[i], depth);
        copy_or_zero(is_there, to + (i * DEPTHS + j) * LINES * 128,
                     source.elements.data + (is_there ? rows[i].offset + depth.offset : 0));
      }
    }
  }

 private:
  static constexpr int LINES = WARPGROUP / 8, DEPTHS = BY_DEPTH ? 1 : 64 / LINES,
                       HELD = ROWS / LINES / DEPTHS;

  static INLINE u32 line() { return threadIdx.x / 8; }
  static INLINE u32 word() { return threadIdx.x % 8; }

  const Source& source;
  Spot<u32> rows[HELD];
};

// The same by TMA. Each of the cluster's BLOCKS loads some of the boxes for all.
template <int ROWS, bool BY_DEPTH, int BLOCKS>
class Feed<ROWS, BY_DEPTH, BLOCKS, TensorMap> {
 public:
  static constexpr u32 MAPPED_BYTES = ROWS / 64 * BOX_BYTES;

  INLINE Feed(const TensorMap& map, u32 matrix, u32 first, u32)
      : map(map), matrix(matrix), first(first) {}

  INLINE void load(u32 boxes, Barrier full, u32 k, u32) const {
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int box = 0; box < ROWS / 64; ++box) {
      if (box % BLOCKS != blockIdx.x % BLOCKS) continue;
      const u32 row = first + 64 * box;
      map.load<BLOCKS>(boxes + box * BOX_BYTES, full.address, BY_DEPTH ? k : row,
                       BY_DEPTH ? row : k, matrix);
    }
  }

 private:
  const TensorMap& map;
  u32 matrix, first;
};
