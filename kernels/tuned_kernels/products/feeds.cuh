// How an operand's slices reach shared memory, as the swizzled boxes that wgmma reads.
#pragma once

#include "hopper.cuh"
#include "operands.cuh"

// An operand that TMA reads. If it lies by depth, the `tail`'s boxes have as many rows as are left
// over at the end. TMA would make up the others, but far more slowly than it loads them.
struct Mapped {
  TensorMap whole, tail;

  INLINE void prefetch(bool has_tail) const {
    whole.prefetch();
    if (has_tail) tail.prefetch();
  }
};

template <typename Source>
constexpr bool is_mapped = same_type<Source, Mapped>;

// ROWS rows of an `Operand` of halves, which a warpgroup gathers 16 bytes at a time. So they may
// lie anywhere, as those of an image's overlapping view do. Eight lanes copy a line of a box.
template <int ROWS, bool BY_DEPTH, int BLOCKS, typename Source>
class Feed {
 public:
  static constexpr u32 mapped_bytes = 0;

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

// The same by TMA. Each of the cluster's BLOCKS loads some of the boxes for all. Rows past the end
// may keep what the stage last held. Their results are dropped.
template <int ROWS, bool BY_DEPTH, int BLOCKS>
class Feed<ROWS, BY_DEPTH, BLOCKS, Mapped> {
 public:
  const u32 mapped_bytes;

  INLINE Feed(const Mapped& maps, u32 matrix, u32 first, u32 end)
      : mapped_bytes(128 * loaded(first < end ? min(end - first, u32(ROWS)) : 0)),
        maps(maps),
        matrix(matrix),
        first(first),
        end(end) {}

  INLINE void load(u32 boxes, Barrier full, u32 k, u32) const {
    if (threadIdx.x != 0) return;
    if constexpr (BY_DEPTH) {
      const u32 own = blockIdx.x % BLOCKS * BOX_ROWS, row = first + own;
      const TensorMap& map = row + BOX_ROWS <= end ? maps.whole : maps.tail;
      if (row < end) map.load<BLOCKS>(boxes + 128 * own, full.address, k, row, matrix);
    } else {
#pragma unroll
      for (u32 box = 0; box < ROWS / 64; ++box) {
        const u32 row = first + 64 * box;
        if ((box + k / 64) % BLOCKS == blockIdx.x % BLOCKS && row < end)
          maps.whole.load<BLOCKS>(boxes + box * BOX_BYTES, full.address, row, k, matrix);
      }
    }
  }

 private:
  static constexpr u32 BOX_ROWS = ROWS / BLOCKS;

  static INLINE u32 loaded(u32 rows) { return BY_DEPTH ? rows : rows + 63 & ~63u; }

  const Mapped& maps;
  u32 matrix, first, end;
};
