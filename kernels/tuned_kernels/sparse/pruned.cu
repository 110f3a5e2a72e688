// Making a 2:4 matrix, undoing that, and its product for any dtype and layout. See `pruned.cuh`.
#include "pruned.cuh"

// A thread makes one word of positions, and so has 16 elements of each of two rows.
template <typename Real, typename In, typename Values, typename Positions>
__global__ void prune(In in, i64 rows, i64 depth, i64 words, Values values, Positions positions) {
  const u64 band = thread_number() / words, word = thread_number() % words;
  if (band * PATCH_ROWS >= rows) return;
  u32 packed = 0;
#pragma unroll
  for (int group = 0; group < 8; ++group) {
    const u64 row = band * PATCH_ROWS + word % WARP / 4 + group / 4 * 8;
    const u64 first = word / WARP * PATCH_DEPTH + word % 4 * 16 + group % 4 * 4;
    if (row >= rows || first >= depth) {
      packed |= 0b0100u << 4 * group;
      continue;
    }
    const auto four = unrolled<4>([&](int i) { return in.read({row, first + i}); });
    const auto sizes = unrolled<4>([&](int i) {
      const Real value = convert<Real>(four[i]);
      return value < 0 ? -value : value;
    });
    const auto exceeds = [](Real a, Real b) { return a > b || (a != a && b == b); };
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int ahead = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        ahead += j < i ? !exceeds(sizes[i], sizes[j]) : exceeds(sizes[j], sizes[i]);
      if (ahead >= 2) continue;
      *values.address({row, first / 2 + kept}) = four[i];
      packed |= u32(i) << 4 * group + 2 * kept++;
    }
  }
  *positions.address({band, word}) = packed;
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
