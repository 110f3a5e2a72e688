// A symmetric eigenproblem by two-sided Jacobi. A lane holds a row of a and a row of v, and N / 2
// rotations happen at once: columns turn within each lane, and rows by a shuffle with the
// partner's.
//
// Register p always holds the column that is at place p of the round robin. So every index is
// fixed, though the loop over rounds is not unrolled.
#include "failures.cuh"
#include "group.cuh"
#include "rotation.cuh"

template <typename T, int N>
INLINE void move_up_a_place(Line<T, N>& row) {
  const T first = row[0];
#pragma unroll
  for (int p = 0; p < N - 2; ++p) row[p] = row[p + 1];
  row[N - 2] = first;
}

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    eigh_registers(Span<RANK> span, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> values,
                   Batch<T, RANK> vectors) {
  const Group<N, RANK> group(span);
  const int n = as.first.rows, i = group.lane;
  Line<T, N>& shared_line = *group.template lines<T>(1);

  // The diagonal is kept apart, and its registers hold zeros.
  Line<T, N> a = group.load_symmetric(as[group.at]), v;
  const auto [is_valid, scale] = group.normalise(a);
  T diagonal = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (j == i) diagonal = a[j], a[j] = 0;
    v[j] = j == i;
  }

  // A matrix that has converged is left alone, so its result does not depend on its neighbours.
  bool is_busy = true;
  for (int sweeps = 0; sweeps < MOST_SWEEPS && __any_sync(ALL_LANES, is_busy); ++sweeps) {
    bool is_needed = false;
#pragma unroll 1
    for (int round = 0; round < N - 1; ++round) {
      const int place = i == N - 1 ? i : i >= round ? i - round : i - round + N - 1;
      const int partner = player_at(N - 1 - place, round, N), pair = smaller(place, N - 1 - place);
      const bool is_first = place == pair;
      T coupling = 0;
#pragma unroll
      for (int p = 0; p < N / 2; ++p) {
        if (p == pair) coupling = is_first ? a[N - 1 - p] : a[p];
      }
      // Rounding leaves a slightly unsymmetric, and only its symmetric part can be cleared.
      coupling = (coupling + group.from_lane(coupling, partner)) / 2;
      const T other = group.from_lane(diagonal, partner);
      T first = is_first ? diagonal : other, second = is_first ? other : diagonal;
      const T least = negligible_coupling(first, second);
      const bool turns = is_busy && M::fabs(coupling) > least;
      Rotation<T> own;
      if (turns) {
        is_needed |= M::fabs(coupling) > 2 * least;
        own = own.clearing(coupling, first, second);
        diagonal = is_first ? first : second;
      }
      shared_line[2 * pair + !is_first] = is_first ? own.sine : own.versine;
      __syncwarp();
      const Line<T, N> rotations = shared_line;
      if (!is_first) own.sine = -own.sine;
#pragma unroll
      for (int p = 0; p < N / 2; ++p) {
        T &x = a[p], &y = a[N - 1 - p];
        if (turns && p == pair) x = y = 0;
        x += own.first_change(x, group.from_lane(x, partner));
        y += own.first_change(y, group.from_lane(y, partner));
        const Rotation<T> rotation = {rotations[2 * p], rotations[2 * p + 1]};
        rotation.turn(x, y);
        rotation.turn(v[p], v[N - 1 - p]);
      }
      move_up_a_place(a), move_up_a_place(v);
      __syncwarp();
    }
    is_busy = group.any(is_needed);
  }

  const int place = group.place_in_order(diagonal, n);
  const bool has_failed = is_busy || !is_valid;
  if (has_failed && i == 0) report(group.at, is_busy ? NOT_CONVERGED : NOT_FINITE);
  const bool writes = group.is_live && i < n && !has_failed;
  if (writes) values[group.at].set(place, 0, diagonal / scale);
  const auto sorted = vectors[group.at];
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const int column = group.from_lane(place, j);
    if (writes && j < n) sorted.set(i, column, v[j]);
  }
}
