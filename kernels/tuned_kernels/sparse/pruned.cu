// Making a 2:4 matrix, undoing that, and its product for any dtype and layout. See `pruned.cuh`.
#include "collectives.cuh"
#include "pruned.cuh"

// A bit for each of the two largest magnitudes. NaN is the largest, and a tie goes to the earlier.
template <typename Real>
INLINE u32 largest_two(const Array<Real, 4>& four) {
  const auto sizes = unrolled<4>([&](int i) { return four[i] < 0 ? -four[i] : four[i]; });
  const auto exceeds = [&](int i, int j) {
    return !(sizes[i] <= sizes[j]) && sizes[j] == sizes[j];
  };
  u32 kept = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int ahead = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) ahead += j < i ? !exceeds(i, j) : exceeds(j, i);
    kept |= u32(ahead < 2) << i;
  }
  return kept;
}

// A thread has one group of four. A warp has a patch's width of the two rows that share words.
template <typename Real, typename In, typename Values, typename Positions>
__global__ void prune(In in, i64 rows, i64 depth, i64 patches, Values values, Positions positions) {
  const u64 warp = thread_number() / WARP, band = warp / 8 / patches, patch = warp / 8 % patches;
  if (band * PATCH_ROWS >= rows) return;
  const u32 lower = lane_id() / 16, group = lane_id() % 16;
  const u64 row = band * PATCH_ROWS + warp % 8 + 8 * lower, first = patch * PATCH_DEPTH + 4 * group;
  u32 kept = 0b0011;
  if (row < rows && first < depth) {
    const auto four = unrolled<4>([&](int i) { return in.read({row, first + i}); });
    kept = largest_two(unrolled<4>([&](int i) { return convert<Real>(four[i]); }));
    *values.address({row, first / 2}) = kept & 1 ? four[0] : kept & 2 ? four[1] : four[2];
    *values.address({row, first / 2 + 1}) = kept & 8 ? four[3] : kept & 4 ? four[2] : four[1];
  }
  u32 word = (__ffs(kept) - 1 | 31 - __clz(kept) << 2) << 16 * lower + group % 4 * 4;
  word |= shuffle_xor(word, 1);
  word |= shuffle_xor(word, 2);
  word |= shuffle_xor(word, 16);
  if (!lower && group % 4 == 0)
    *positions.address({band, patch * WARP + warp % 8 * 4 + group / 4}) = word;
}

// A thread makes one group of four.
template <typename Values, typename Positions, typename Out>
__global__ void spread(Values values, Positions positions, i64 rows, i64 groups, Out out) {
  const u64 row = thread_number() / groups, group = thread_number() % groups;
  if (row >= rows) return;
  const u32 own = positions_of(positions, row, group / 4) >> group % 4 * 4;
  const auto first = values.read({row, 2 * group}), second = values.read({row, 2 * group + 1});
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    *out.address({row, 4 * group + i}) = i == (own & 3)        ? first
                                         : i == (own >> 2 & 3) ? second
                                                               : typename Out::Element{};
  }
}

// A thread makes one element. A warp's lie side by side, and so read the same values.
template <typename Total, typename Values, typename Positions, typename Other, typename Out>
__global__ void multiply_pruned(Values values, Positions positions, Other other, Out out, i64 rows,
                                i64 columns, i64 depth) {
  const u64 row = thread_number() / columns, column = thread_number() % columns;
  if (row >= rows) return;
  Total total = {};
  for (u64 first = 0; first < depth / 2; first += 8) {
    const u32 own = positions_of(positions, row, first / 8);
#pragma unroll
    for (u64 kept = first; kept < first + 8; ++kept) {
      if (kept >= depth / 2) break;
      total += convert<Total>(values.read({row, kept})) *
               convert<Total>(other.read({column_of(kept, own), column}));
    }
  }
  *out.address({row, column}) = convert<typename Out::Element>(total);
}
