// A CSR matrix times a dense vector or matrix, in tiles of equal work (merge path).
//
// Write the matrix as one sequence: each row's entries, and then a mark for its end. A tile is a
// fixed length of that, so neither a huge row nor a million empty ones can hold a block up. A row
// that crosses tiles leaves a part in each, and a last kernel adds those in a fixed order.
#include "dependent_launch.cuh"
#include "terms.cuh"

// Rows [first_row, end_row) end within the tile.
struct Tile {
  i64 first_row, end_row;
  Span entries;
};

template <typename Total>
struct Tiling {
  i64* first_rows;
  // By tile and column: its part of the first row that ends in it, and of the row that it ends in.
  Total *heads, *tails;
  i64 count;
  Divisor<u64> length;

  // Bad pointers leave `first_rows` with anything in it. A tile that makes no sense is empty.
  template <typename Rows>
  INLINE Tile tile(i64 number, const Rows& rows) const {
    const i64 begin = number * length.value;
    const i64 end = clamped(begin + length.value, 0, rows.rows() + rows.entries());
    const i64 first_row = clamped(first_rows[number], 0, rows.rows());
    const i64 next = number + 1 < count ? first_rows[number + 1] : rows.rows();
    const i64 end_row = clamped(next, first_row, rows.rows());
    const Span entries = {begin - first_row, end - end_row};
    if (entries.begin < 0 || entries.end < entries.begin || entries.end > rows.entries()) return {};
    return {first_row, end_row, entries};
  }
};

// A thread has a row, and names it in each tile that starts within it.
template <typename Rows, typename Tiling>
__global__ void cut_tiles(Rows rows, Tiling tiling) {
  take_turn();
  const i64 row = thread_number();
  if (row >= rows.rows()) return;
  const Span span = rows.span(row);
  const i64 last = tiling.length.divide(row + span.end);
  i64 tile = tiling.length.divide(row + span.begin + tiling.length.value - 1);
  for (; tile <= last; ++tile) tiling.first_rows[tile] = row;
}

// The total since the last end of a row.
template <typename Total>
struct Open {
  Total total;
  u32 has_closed;
};

struct Continue {
  template <typename T>
  static INLINE T identity() {
    return T{};
  }
  template <typename T>
  static INLINE T combine(T earlier, T later) {
    return later.has_closed ? later : T{earlier.total + later.total, earlier.has_closed};
  }
};

// For a vector. A block reads its tile's entries side by side, whatever rows they are in, and puts
// the terms in shared memory. Each thread then walks ITEMS of the sequence. ITEMS is odd, which
// keeps the walkers in different banks.
template <int THREADS, int ITEMS, typename Factors, typename Out, typename Tiling>
__global__ void __launch_bounds__(THREADS) multiply_tiles(Factors factors, Out out, Tiling tiling) {
  using Total = typename Factors::Total;
  __shared__ Total shared_terms[THREADS * ITEMS];
  __shared__ u16 shared_ends[THREADS * ITEMS];

  take_turn();
  const Tile tile = tiling.tile(blockIdx.x, factors.rows);
  const u32 rows = tile.end_row - tile.first_row, entries = tile.entries.end - tile.entries.begin;
  // Threads are rotated so that a warp's entries fill whole cache lines.
  const u32 turn = (threadIdx.x - u32(tile.entries.begin) % WARP) % THREADS;
  const auto terms =
      factors.template terms<ITEMS>(tile.entries.begin + turn, THREADS, tile.entries.end, 0);
  for (u32 row = threadIdx.x; row < rows; row += THREADS) {
    const i64 end = factors.rows.pointers[tile.first_row + row + 1];
    shared_ends[row] = clamped(end - tile.entries.begin, 0, entries);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) shared_terms[i * THREADS + turn] = terms[i][0];
  __syncthreads();

  Total* const shared_totals = shared_terms + entries;
  const u32 start = threadIdx.x * ITEMS;
  const u32 own_row =
      partition_point<u32>(0, rows, [&](u32 r) { return shared_ends[r] + r < start; });
  u32 row = own_row, entry = start - own_row;
  Total total = {};
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (row < rows && shared_ends[row] <= entry) {
      shared_totals[row++] = total;
      total = {};
    } else if (entry < entries) {
      total = total + shared_terms[entry++];
    }
  }

  const auto open = block_scan<Continue, THREADS>(Open<Total>{total, row != own_row});
  if (row != own_row) shared_totals[own_row] = open.before.total + shared_totals[own_row];
  __syncthreads();
  for (row = threadIdx.x; row < rows; row += THREADS) {
    if (row == 0) tiling.heads[blockIdx.x] = shared_totals[0];
    if (row != 0) store_totals(out, tile.first_row + row, 0, Array<Total, 1>{{shared_totals[row]}});
  }
  if (threadIdx.x == 0) tiling.tails[blockIdx.x] = open.total.total;
}

// For a matrix. Lanes side by side on the columns walk a tile's rows together.
template <int THREADS, int UNROLL, typename Factors, typename Out, typename Tiling>
__global__ void __launch_bounds__(THREADS, 4)
    walk_tiles(Factors factors, Out out, Tiling tiling, Teams teams) {
  const auto seat = teams.seat(Factors::PACK);
  take_turn();
  if (seat.task >= tiling.count || seat.column >= teams.width) return;
  const Tile tile = tiling.tile(seat.task, factors.rows);
  for (i64 row = tile.first_row, begin = tile.entries.begin; row <= tile.end_row; ++row) {
    const bool is_tail = row == tile.end_row;
    const i64 last = tile.entries.end;
    const i64 end = is_tail ? last : clamped(factors.rows.pointers[row + 1], begin, last);
    const auto totals = factors.template total<UNROLL>(begin, 1, end, seat.column);
    if (is_tail || row == tile.first_row) {
      auto* part = (is_tail ? tiling.tails : tiling.heads) + seat.task * teams.width + seat.column;
#pragma unroll
      for (int j = 0; j < Factors::PACK; ++j) part[j] = totals[j];
    } else {
      store_totals(out, row, seat.column, totals);
    }
    begin = end;
  }
}

// A team finishes the first row that ends in its tile.
template <typename Total, typename Rows, typename Out>
__global__ void join_tiles(Rows rows, Out out, Tiling<Total> tiling, Teams teams) {
  const auto seat = teams.seat(1);
  take_turn();
  const bool has_tile = seat.task < tiling.count && seat.column < teams.width;
  const Tile tile = has_tile ? tiling.tile(seat.task, rows) : Tile{};
  const bool has_row = tile.first_row < tile.end_row;
  Array<Total, 1> total = {};
  if (has_row) {
    const i64 begin = clamped(rows.pointers[tile.first_row], 0, rows.entries());
    const i64 first = tiling.length.divide(tile.first_row + begin);
    if (seat.turn == 0) total[0] = tiling.heads[seat.task * teams.width + seat.column];
#pragma unroll 4
    for (i64 earlier = first + seat.turn; earlier < seat.task; earlier += seat.turns) {
      total[0] = total[0] + tiling.tails[earlier * teams.width + seat.column];
    }
  }
  total = teams.add_up(total);
  if (has_row && seat.turn == 0) store_totals(out, tile.first_row, seat.column, total);
}
