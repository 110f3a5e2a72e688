// The steps of a product of two sparse matrices that have nothing to tune.
#include "expansion.cuh"

// For each entry of `left`, where its row of `right` begins and how long it is. This also checks
// all of `right`, so that the later kernels can trust it.
template <typename Left, typename Right, typename Firsts, typename Counts>
__global__ void count_products(Left left, Right right, Firsts firsts, Counts counts) {
  const i64 i = thread_number();
  if (i < right.rows()) right.span(i);
  if (i < right.entries()) right.admits(right.indices[i]);
  if (i >= counts.size) return;
  const bool has_row = i < left.entries() && left.admits(left.indices[i]);
  const Span span = has_row ? right.span(left.indices[i]) : Span{};
  firsts[i] = span.begin;
  counts[i] = span.end - span.begin;
}

// A thread makes one product, with its key.
template <typename Total, typename Rows, typename Starts, typename Firsts, typename Left,
          typename Columns, typename Right, typename Keys, typename Values>
__global__ void expand(Rows rows, Starts starts, Firsts firsts, Left left, Columns columns,
                       Right right, i64 column_bits, Keys keys, Values values) {
  const i64 number = thread_number();
  if (number >= keys.size) return;
  const auto has_begun = [&](i64 row) { return starts[rows.pointers[row]] <= number; };
  const i64 row = partition_point<i64>(1, rows.rows(), has_begun) - 1;
  const Span span = {rows.pointers[row], rows.pointers[row + 1]};
  const auto term = term_at<Total>(number, span, starts, firsts, left, columns, right);
  keys[number] = key_of(row, term.column, column_bits);
  values[number] = term.value;
}

// Each row lies where its products began. 2^`lane_bits` lanes move it up to its predecessor.
template <typename Rows, typename Starts, typename Offsets, typename Columns, typename Values,
          typename Pointers, typename Indices, typename Packed>
__global__ void close_gaps(Rows rows, Starts starts, Offsets offsets, Columns columns,
                           Values values, i64 lane_bits, Pointers pointers, Indices indices,
                           Packed packed) {
  const i64 row = thread_number() >> lane_bits;
  const u32 lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  if (row > rows.rows()) return;
  const i64 to = offsets[row];
  if (lane == 0) pointers[row] = to;
  if (row == rows.rows()) return;
  const i64 from = starts[rows.pointers[row]];
  const u32 count = offsets[row + 1] - to;
  constexpr int BATCH = 4;
  for (u32 first = lane; first < count; first += BATCH * lanes) {
    const auto at = [&](int i) { return first + i * lanes < count ? first + i * lanes : first; };
    const auto own_columns = unrolled<BATCH>([&](int i) { return columns.data[from + at(i)]; });
    const auto own_values = unrolled<BATCH>([&](int i) { return values.data[from + at(i)]; });
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * lanes >= count) break;
      indices.data[to + at(i)] = own_columns[i];
      packed.data[to + at(i)] = own_values[i];
    }
  }
}
