// Forward or back substitution with one triangle of a CSR matrix. See `sweep.cuh`.
//
// A solved element is passed to the warp's own rows through shared memory, and to other warps in
// cells that carry a mark beside each 32 bits of it, so that no fence stands in the chain.
#include "sweep.cuh"

template <typename T>
struct Board {
  static constexpr int PARTS = sizeof(T) / 4;

  volatile u64* cells;

  INLINE void post(i64 row, T value) const {
    const auto parts = bit_cast<Array<u32, PARTS>>(value);
#pragma unroll
    for (int i = 0; i < PARTS; ++i) cells[row * PARTS + i] = u64(1) << 32 | parts[i];
  }

  INLINE bool read(i64 row, T& value) const {
    const auto seen = unrolled<PARTS>([&](int i) -> u64 { return cells[row * PARTS + i]; });
    value = bit_cast<T>(unrolled<PARTS>([&](int i) { return u32(seen[i]); }));
    bool is_whole = true;
#pragma unroll
    for (int i = 0; i < PARTS; ++i) is_whole &= seen[i] >> 32 != 0;
    return is_whole;
  }
};

// Rows are solved in order of their turn, which for an upper triangle counts from the last.
template <int THREADS, typename Rows, typename Values, typename Given, typename Out>
__global__ void __launch_bounds__(THREADS)
    substitute(Rows rows, Values values, Given given, Out out, Sweep sweep, i64 width, u32 is_upper,
               u32 is_unit) {
  using T = typename Values::Element;
  __shared__ T shared_solved[THREADS];
  T* const solved = shared_solved + warp_id() * WARP;

  const i64 count = rows.rows(), ticket = sweep.draw_ticket(), column = ticket % width;
  const auto turn_of = [&](i64 row) { return is_upper ? count - 1 - row : row; };
  const i64 first_turn = sweep.first_of(ticket / width), turn = first_turn + sweep.team();
  const i64 row = turn_of(turn);
  const Board<T> board = {sweep.cells() + column * count * Board<T>::PARTS};

  bool is_done = turn >= count;
  const Span span = is_done ? Span{} : rows.span(row);
  T rest = is_done || sweep.lane() ? T{} : given.read({u64(row), u64(column)}), pivot = {};
  i64 taken = sweep.lane();
  for (u32 done; (done = __ballot_sync(ALL_LANES, is_done)) != ALL_LANES;) {
    for (; taken < span.end - span.begin; taken += sweep.lanes()) {
      const i64 entry = is_upper ? span.end - 1 - taken : span.begin + taken;
      const i64 other = rows.indices[entry], needed = turn_of(other);
      if (!rows.admits(other) || needed > turn) continue;
      T known;
      if (needed == turn) {
        pivot = pivot + values[entry];
        continue;
      } else if (needed >= first_turn) {
        const u32 leader = (needed - first_turn) << sweep.lane_bits;
        if (!(done >> leader & 1)) break;
        known = solved[leader];
      } else if (!board.read(other, known)) {
        break;
      }
      rest = rest - values[entry] * known;
    }
    const bool finishes = sweep.whole_team(!is_done && taken >= span.end - span.begin);
    if (!__any_sync(ALL_LANES, finishes)) {
      sweep.rest();
      continue;
    }
    const T numerator = sweep.team_total(rest), divisor = sweep.team_total(pivot);
    if (finishes && sweep.lane() == 0) {
      const T value = is_unit ? numerator : Math<>::divide(numerator, divisor);
      board.post(row, value);
      *out.address({u64(row), u64(column)}) = solved[lane_id()] = value;
      if (!is_unit && divisor == T{}) sweep.fail(row, count);
    }
    is_done |= finishes;
    __syncwarp();
  }
}
