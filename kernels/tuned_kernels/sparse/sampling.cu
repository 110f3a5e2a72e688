// Products `left @ right.mH` that are wanted only at the places of some keys, for gradients.
#include "collectives.cuh"
#include "math.cuh"
#include "matrix.cuh"

// An entry outside the diagonals from `lowest` to `highest` is zero.
INLINE bool is_between(u64 key, i64 column_bits, i64 lowest, i64 highest) {
  const i64 diagonal = column_in(key, column_bits) - row_in(key, column_bits);
  return lowest <= diagonal && diagonal <= highest;
}

// Both are dense. An entry has 2^`lane_bits` lanes.
template <typename Total, typename Keys, typename Left, typename Right, typename Values>
__global__ void sample_product(Keys keys, i64 column_bits, i64 lowest, i64 highest, Left left,
                               Right right, i64 width, i64 lane_bits, Values values) {
  const i64 entry = thread_number() >> lane_bits;
  const u32 lanes = 1 << lane_bits, lane = threadIdx.x % lanes;
  Total total = {};
  if (entry < keys.size && is_between(keys[entry], column_bits, lowest, highest)) {
    const i64 row = row_in(keys[entry], column_bits), column = column_in(keys[entry], column_bits);
    for (u64 k = lane; k < width; k += lanes) {
      const Total other = Math<>::conjugate(convert<Total>(right.read({u64(column), k})));
      total = total + convert<Total>(left.read({u64(row), k})) * other;
    }
  }
  for (u32 step = 1; step < lanes; step *= 2) total = total + shuffle_xor(total, step);
  if (entry < keys.size && lane == 0) values[entry] = convert<typename Values::Element>(total);
}

// Both are sorted CSR. A thread has an entry, walks the shorter row, and bisects the longer.
template <typename Keys, typename Left, typename LeftValues, typename Right, typename RightValues,
          typename Values>
__global__ void sample_sparse_product(Keys keys, i64 column_bits, i64 lowest, i64 highest,
                                      Left left, LeftValues left_values, Right right,
                                      RightValues right_values, Values values) {
  const i64 entry = thread_number();
  if (entry >= keys.size) return;
  const Span first = left.span(row_in(keys[entry], column_bits));
  const Span second = right.span(column_in(keys[entry], column_bits));
  const bool walks_left = first.end - first.begin <= second.end - second.begin;
  const Span walked = walks_left ? first : second;
  Span searched = walks_left ? second : first;
  const auto column_at = [&](bool is_left, i64 at) -> i64 {
    return is_left ? left.indices[at] : right.indices[at];
  };
  using T = typename Values::Element;
  T total = {};
  for (i64 own = walked.begin; own < walked.end; ++own) {
    const i64 column = column_at(walks_left, own);
    const i64 found = searched.begin = partition_point(
        searched.begin, searched.end, [&](i64 at) { return column_at(!walks_left, at) < column; });
    if (found == searched.end || column_at(!walks_left, found) != column) continue;
    total = total + left_values[walks_left ? own : found] *
                        Math<>::conjugate(right_values[walks_left ? found : own]);
  }
  values[entry] = is_between(keys[entry], column_bits, lowest, highest) ? total : T{};
}
