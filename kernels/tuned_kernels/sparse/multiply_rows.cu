// A CSR matrix times a dense vector or matrix, a row at a time.
//
// A row belongs to one thread, or to lanes of a warp that read its entries side by side. That needs
// one launch and no scratch memory, but a warp takes as long as its longest row.
#include "terms.cuh"

template <int THREADS, int UNROLL, typename Factors, typename Out>
__global__ void __launch_bounds__(THREADS) multiply_rows(Factors factors, Out out, Teams teams) {
  const auto seat = teams.seat(Factors::PACK);
  const bool has_work = seat.task < factors.rows.rows() && seat.column < teams.width;
  const Span span = has_work ? factors.rows.span(seat.task) : Span{};
  const auto totals = teams.add_up(
      factors.template total<UNROLL>(span.begin + seat.turn, seat.turns, span.end, seat.column));
  if (has_work && seat.turn == 0) store_totals(out, seat.task, seat.column, totals);
}
