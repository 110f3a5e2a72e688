// Incomplete LU and Cholesky factors with no fill, of a sorted CSR matrix. See `sweep.cuh`.
//
// A team takes its row's entries left of the diagonal in turn, each once the row that it names is
// done. The lanes share the search for the columns that the two rows have in common.
#include "../linalg/scalars.cuh"
#include "sweep.cuh"

// What a finished row's cell holds in place of one more than its diagonal entry's number.
constexpr u64 NO_DIAGONAL = ~u64(0);

// Calls `visit(a, b)` for each pair of entries with one column. The shorter span is walked and the
// longer bisected, so one huge row costs the others little.
template <typename Columns, typename Visit>
INLINE void for_common_columns(const Columns& columns, Span first, Span second, const Sweep& sweep,
                               Visit visit) {
  const bool walks_first = first.end - first.begin <= second.end - second.begin;
  const Span walked = walks_first ? first : second, searched = walks_first ? second : first;
  for (i64 own = walked.begin + sweep.lane(); own < walked.end; own += sweep.lanes()) {
    const auto is_before = [&](i64 entry) { return columns[entry] < columns[own]; };
    const i64 found = partition_point(searched.begin, searched.end, is_before);
    if (found == searched.end || columns[found] != columns[own]) continue;
    visit(walks_first ? own : found, walks_first ? found : own);
  }
}

// For Cholesky, `rows` is a lower triangle. LU leaves both factors in `out`, without L's ones.
template <int THREADS, bool IS_CHOLESKY, typename Rows, typename Values>
__global__ void __launch_bounds__(THREADS)
    factor(Rows rows, Values values, Values out, Sweep sweep) {
  using T = typename Values::Element;
  const i64 row = sweep.first_of(sweep.draw_ticket()) + sweep.team();
  bool is_done = row >= rows.rows();
  const Span span = is_done ? Span{} : rows.span(row);
  for (i64 entry = span.begin + sweep.lane(); entry < span.end; entry += sweep.lanes()) {
    out[entry] = values[entry];
  }
  __syncwarp();

  for (i64 at = span.begin; !__all_sync(ALL_LANES, is_done);) {
    const i64 above = at < span.end ? rows.indices[at] : rows.rows();
    const bool finishes = !is_done && above >= row, waits = !is_done && above < row;
    const u64 cell =
        shuffle(waits && sweep.lane() == 0 ? u64(sweep.cells()[above]) : 0, sweep.leader());
    const bool eliminates = cell && cell != NO_DIAGONAL;
    const i64 pivot = cell - 1;
    if (eliminates) __threadfence();

    T result = {};
    if constexpr (IS_CHOLESKY) {
      T overlap = {};
      const Span own = {span.begin, at};
      if (eliminates || finishes) {
        const Span theirs = finishes ? own : Span{rows.pointers[above], pivot};
        for_common_columns(rows.indices, own, theirs, sweep, [&](i64 a, i64 b) {
          overlap = overlap + out[a] * M::conjugate(out[b]);
        });
      }
      overlap = sweep.team_total(overlap);
      if (eliminates) result = M::divide(out[at] - overlap, out[pivot]);
      if (finishes && above == row) result = convert<T>(M::sqrt(real_part(out[at] - overlap)));
    } else if (eliminates) {
      result = M::divide(out[at], out[pivot]);
      const Span own = {at + 1, span.end}, theirs = {pivot + 1, rows.pointers[above + 1]};
      for_common_columns(rows.indices, own, theirs, sweep,
                         [&](i64 a, i64 b) { out[a] = out[a] - result * out[b]; });
    } else if (finishes && above == row) {
      result = out[at];
    }
    __syncwarp();

    if (sweep.lane() == 0 && (eliminates || (finishes && above == row))) out[at] = result;
    if (finishes) __threadfence();
    __syncwarp();
    if (finishes && sweep.lane() == 0) {
      sweep.cells()[row] = above == row ? at + 1 : NO_DIAGONAL;
      if (IS_CHOLESKY ? !(real_part(result) > 0) : result == T{}) sweep.fail(row, rows.rows());
    }
    at += cell != 0;
    is_done |= finishes;
  }
}

// Marks the entries of one triangle. With `is_unit`, the diagonal's values become ones.
template <typename Keys, typename Values, typename Marks, typename Out>
__global__ void mark_triangle(Keys keys, Values values, i64 column_bits, i64 is_upper, i64 is_unit,
                              Marks marks, Out out) {
  const i64 entry = thread_number();
  if (entry >= keys.size) return;
  const i64 offset = column_in(keys[entry], column_bits) - row_in(keys[entry], column_bits);
  marks[entry] = {is_upper ? offset >= 0 : offset <= 0};
  out[entry] = is_unit && offset == 0 ? convert<typename Out::Element>(1) : values[entry];
}
