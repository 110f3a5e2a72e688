// The products of two CSR matrices, numbered: each entry of the first times a row of the second.
#pragma once

#include "matrix.cuh"

template <typename Total>
struct Term {
  i64 column;
  Total value;
};

// The products of entry e have the numbers from `starts[e]` on, and use the second matrix's entries
// from `firsts[e]` on. This one belongs to an entry in `span`.
template <typename Total, typename Starts, typename Left, typename Columns, typename Right>
INLINE Term<Total> term_at(i64 number, Span span, const Starts& starts, const Starts& firsts,
                           const Left& left, const Columns& columns, const Right& right) {
  const auto has_begun = [&](i64 entry) { return starts.data[entry] <= number; };
  const i64 entry = partition_point(span.begin + 1, span.end, has_begun) - 1;
  const i64 partner = firsts.data[entry] + number - starts.data[entry];
  return {columns[partner], convert<Total>(left[entry]) * convert<Total>(right[partner])};
}
