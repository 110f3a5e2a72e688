// What `svd.cu` computes, for small matrices, by one-sided Jacobi. A lane holds a column of a w and
// one of w. In each round it fetches its partner's by shuffles, and the two find the same rotation.
//
// The lengths of the orthogonal columns are the singular values, and their QR gives u, which is
// thus orthogonal even where a length is zero. A lane then solves for a column of x.
#include "failures.cuh"
#include "householder_registers.cuh"
#include "rotation.cuh"
#include "singular_values.cuh"

template <typename T, int N>
INLINE T dot(const Line<T, N>& x, const Line<T, N>& y) {
  T sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += x[i] * y[i];
  return sum;
}

// Makes the first n columns orthogonal, and returns whether that converged.
template <typename T, int N, int RANK>
INLINE bool orthogonalise(const Group<N, RANK>& group, int n, Line<T, N>& x, Line<T, N>& w) {
  const int j = group.lane, players = n + n % 2;
  bool is_busy = true;  // A matrix that has converged is left alone, whatever its neighbours do.
  for (int sweeps = 0; sweeps < MOST_SWEEPS && __any_sync(ALL_LANES, is_busy); ++sweeps) {
    bool is_needed = false;
#pragma unroll 1
    for (int round = 0; round < players - 1; ++round) {
      const int partner = j < players ? partner_of(j, round, players) : j;
      const Line<T, N> y = group.from_lane(x, partner);
      const T coupling = dot(x, y), own = dot(x, x), other = group.from_lane(own, partner);
      T first = j < partner ? own : other, second = j < partner ? other : own;
      const T least = negligible_product(first, second);
      const bool turns = is_busy && M::fabs(coupling) > least;
      if (!__any_sync(ALL_LANES, turns)) continue;
      Rotation<T> rotation;
      if (turns) {
        is_needed |= M::fabs(coupling) > product_slack<T>(N) * least;
        rotation = rotation.clearing(coupling, first, second);
        if (j > partner) rotation.sine = -rotation.sine;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x[i] += rotation.first_change(x[i], y[i]);
        w[i] += rotation.first_change(w[i], group.from_lane(w[i], partner));
      }
    }
    is_busy = group.any(is_needed);
  }
  return !is_busy;
}

template <typename T, int N, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    svd_registers(Span<RANK> span, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> us,
                  Batch<T, RANK> values, Batch<T, RANK> whs, Batch<T, RANK> bs, Batch<T, RANK> xs,
                  Batch<T, RANK> residuals, Batch<i64, RANK> ranks, Cutoff<T, RANK> cutoff,
                  u32 is_hermitian, Goal goal, u64 balances) {
  const Group<N, RANK> group(span);
  const int j = group.lane, n = as.first.columns;
  Line<T, N>*shared_u = group.template lines<T>(2 * N + 1), *shared_w = shared_u + N;
  Line<T, N>& shared_values = shared_w[N];

  const auto a = as[group.at];
  auto column = is_hermitian ? group.load_symmetric(a) : group.load_row(a.transposed(), j);
  const auto [is_valid, scale] = group.normalise(column);
  const T largest = largest_in(column);
  const T own_scale = balances && largest ? unit_scale(largest) : 1;
  Line<T, N> w;
#pragma unroll
  for (int i = 0; i < N; ++i) column[i] *= own_scale, w[i] = i == j ? own_scale : 0;
  const bool has_converged = orthogonalise(group, n, column, w);
  if (j == 0 && !(is_valid && has_converged))
    report(group.at, is_valid ? NOT_CONVERGED : NOT_FINITE);

  const T length = M::sqrt(dot(column, column));
  const int place = group.place_in_order(-length, N);
  shared_u[place] = column, shared_w[place] = w, shared_values[place] = length;
  __syncwarp();
  column = shared_u[j];
  __syncwarp();
  reduce_columns(column, j, n, shared_u);
  T sign = 1;
#pragma unroll
  for (int i = 0; i < N; ++i) sign = i == j && column[i] < 0 ? -1 : sign;
  column = column_of_q(j, n, shared_u, sign);
  if (group.is_live && j < values.first.rows) values[group.at].set(j, 0, shared_values[j] / scale);
  if (goal == FACTORS) {
    group.store_row(us[group.at].transposed(), j, column);
    group.store_row(whs[group.at], j, Line<T, N>(shared_w[j]));
    return;
  }

  __syncwarp();
  shared_u[j] = column;
  __syncwarp();
  if (!group.is_live) return;
  const int rank = cutoff.rank(group.at, &shared_values[0], n, scale);
  if (j < ranks.first.rows) ranks[group.at](0) = rank;
  const bool is_transposed = goal == TRANSPOSED_LEAST_SQUARES;
  const auto* lefts = is_transposed ? shared_w : shared_u;
  const auto* rights = is_transposed ? shared_u : shared_w;
  for (int side = j; side < xs.first.columns; side += N) {
    Line<T, N> b = group.load_row(bs[group.at].transposed(), side), x = {};
#pragma unroll
    for (int i = 0; i < N; ++i) b[i] += goal == PSEUDO_INVERSE && i == side;
#pragma unroll 1
    for (int k = 0; k < rank; ++k) {
      const Line<T, N> left = lefts[k], right = rights[k];
      const T share = dot(left, b), weight = quotient(share, shared_values[k]) * scale;
      // Taking each part out of b is right only for orthonormal lines, which a balanced w lacks.
      const T taken = is_transposed && balances ? 0 : share;
#pragma unroll
      for (int i = 0; i < N; ++i) b[i] -= left[i] * taken, x[i] += right[i] * weight;
    }
    group.store_row(xs[group.at].transposed(), side, x);
    if (side < residuals.first.rows) residuals[group.at].set(side, 0, dot(b, b));
  }
}
