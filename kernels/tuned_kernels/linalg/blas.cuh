// Products and triangular solves, which do most of a blocked factorisation's arithmetic.
#pragma once

#include "crew.cuh"
#include "pivot_scale.cuh"

// The columns that a blocked factorisation finishes at a time: one for each lane.
constexpr int PANEL = WARP;

// What becomes of a product: c = a b, c += a b or c -= a b.
enum Use { ASSIGN, ADD, SUBTRACT };

// One block's product. A team keeps a patch of totals in registers, and reads its operands through
// L1. Its rows are interleaved with its neighbours', so that reads down a column coalesce.
template <typename T>
OUTLINE void multiply_tile(Matrix<T> c, Use use, Matrix<T> a, Matrix<T> b) {
  constexpr int HIGH = sizeof(T) < 16 ? 4 : 2, WIDE = is_complex<T> ? 2 : 4;
  const int down = ceil_div(c.rows, HIGH), across = ceil_div(c.columns, WIDE);
  const bool is_negative = (use == SUBTRACT) ^ a.is_negated ^ b.is_negated;
  a.is_negated = b.is_negated = false;
  for_teams(down * across, a.columns, [&](int patch, Team team) {
    const int top = patch % down, left = patch / down * WIDE;
    const auto rows =
        unrolled<HIGH>([&](int i) { return &a(smaller(top + i * down, c.rows - 1)); });
    const auto columns =
        unrolled<WIDE>([&](int j) { return &b(0, smaller(left + j, c.columns - 1)); });
    T totals[HIGH * WIDE] = {};
#pragma unroll 2
    for (int k = team.lane; k < a.columns; k += team.lanes) {
      const auto x = unrolled<HIGH>([&](int i) { return a.resolve(rows[i][k * a.across]); });
      const auto y = unrolled<WIDE>([&](int j) { return b.resolve(columns[j][k * b.down]); });
#pragma unroll
      for (int e = 0; e < HIGH * WIDE; ++e) totals[e] = totals[e] + x[e % HIGH] * y[e / HIGH];
    }
#pragma unroll 1
    for (int step = 1; step < team.lanes; step *= 2) {
#pragma unroll
      for (int e = 0; e < HIGH * WIDE; ++e) totals[e] = totals[e] + team.other(totals[e], step);
    }
    if (team.lane) return;
    const auto for_patch = [&](auto visit) {
#pragma unroll
      for (int e = 0; e < HIGH * WIDE; ++e) {
        const int i = top + e % HIGH * down, j = left + e / HIGH;
        if (i < c.rows && j < c.columns) visit(totals[e], i, j);
      }
    };
    // All of the patch is read before any is written, so that the reads are in flight together.
    for_patch([&](T& total, int i, int j) {
      total = (use == ASSIGN ? T{} : c(i, j)) + (is_negative ? -total : total);
    });
    for_patch([&](T& total, int i, int j) { c(i, j) = total; });
  });
}

// With LOWER, the elements above the diagonal of `c` may or may not change.
template <typename T>
OUTLINE void multiply(Crew& crew, Matrix<T> c, Use use, Matrix<T> a, Matrix<T> b,
                      Part part = WHOLE) {
  // A small result of a long sum gets small tiles, so that more blocks and lanes share it.
  const bool is_deep = !crew.in_shared && a.columns > 4 * smaller(c.rows, c.columns) + PANEL;
  const int width = is_deep ? 16 : 64, height = is_deep ? 16 : larger<int>(blockDim.x / 4, 64);
  crew.tiles(c.rows, c.columns, height, width, [&](int i, int j) {
    if (part == LOWER && i + height <= j) return;
    multiply_tile(c.from(i, j, height, width), use, a.from(i, 0, height),
                  b.from(0, j, b.rows, width));
  });
}

// A long sum is shared out in runs of at least RUN terms.
constexpr int RUN = 512, MOST_RUNS = 128;

INLINE int runs_in(int length) { return smaller(length / RUN, MOST_RUNS); }

// c = a b, where c may be too small to occupy a crew. `spare` has room for the runs' totals.
template <typename T>
OUTLINE void multiply_deep(Crew& crew, Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> spare) {
  constexpr int TILE = 16;
  const i64 size = i64(c.rows) * c.columns, room = i64(spare.rows) * spare.columns;
  const int runs = size ? smaller<i64>(runs_in(a.columns), room / size) : 0;
  if (runs < 2) return multiply(crew, c, ASSIGN, a, b);
  const int length = ceil_div(a.columns, runs), across = ceil_div(c.columns, TILE);
  const auto totals = [&](int run) {
    return Matrix<T>{spare.data + run * size, 1, c.rows, c.rows, c.columns};
  };
  crew.tiles(c.rows, across * runs, TILE, 1, [&](int i, int task) {
    const int run = task / across, j = task % across * TILE;
    multiply_tile(totals(run).from(i, j, TILE, TILE), ASSIGN, a.from(i, run * length, TILE, length),
                  b.from(run * length, j, length, TILE));
  });
  crew.column_sums(
      runs, size, [&](int run, int e) { return totals(run).data[e]; },
      [&](int e, T sum) { c(e % c.rows, e / c.rows) = sum; });
}

enum Diagonal { STORED, UNIT };

// `solve_lower` for at most PANEL rows. A lane holds one row of a few columns.
template <typename T>
OUTLINE void substitute(Crew& crew, Matrix<T> l, Matrix<T> x, Diagonal diagonal) {
  constexpr int AT_ONCE = 4;
  const int width = blockDim.x / WARP * AT_ONCE, i = lane_id();
  crew.tiles(1, x.columns, 1, width, [&](int, int left) {
    left += warp_id() * AT_ONCE;
    if (left >= x.columns) return;
    const auto has = [&](int j) { return i < x.rows && left + j < x.columns; };
    auto row = unrolled<AT_ONCE>([&](int j) { return has(j) ? x(i, left + j) : T{}; });
    const T one = convert<T>(1), pivot = diagonal == STORED && has(0) ? l.get(i, i) : one;
    const Real<T> scale = pivot_scale(pivot);
    const T reciprocal = diagonal == STORED ? M::divide(one, pivot * scale) : one;
    row = unrolled<AT_ONCE>([&](int j) { return row[j] * scale; });
#pragma unroll 4
    for (int k = 0; k < x.rows; ++k) {
      const bool is_below = i > k && i < x.rows;
      const T factor = is_below ? l.get(i, k) * scale : T{};
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) {
        const T solved = shuffle(row[j] * reciprocal, k);
        if (is_below) row[j] = row[j] - factor * solved;
      }
    }
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j) {
      if (has(j)) x(i, left + j) = row[j] * reciprocal;
    }
  });
}

// Replaces x with the solution of l y = x, for the lower triangle of l.
template <typename T>
OUTLINE void solve_lower(Crew& crew, Matrix<T> l, Matrix<T> x, Diagonal diagonal) {
  for (int k = 0; k < x.rows; k += PANEL) {
    const auto solved = x.from(k, 0, PANEL);
    const int next = k + solved.rows;
    substitute(crew, l.from(k, k), solved, diagonal);
    if (next == x.rows) return;
    multiply(crew, x.from(next, 0), SUBTRACT, l.from(next, k, x.rows, PANEL), solved);
  }
}

template <typename T>
INLINE void solve_upper(Crew& crew, Matrix<T> u, Matrix<T> x) {
  solve_lower(crew, u.from(0, 0, x.rows, x.rows).reversed(), x.upside_down(), STORED);
}

// The sum of a(i, l) b(l, j) over l below `depth`, by one thread.
template <typename T>
INLINE T row_times_column(const Matrix<T>& a, int i, const Matrix<T>& b, int j, int depth) {
  T sum = {};
#pragma unroll 8
  for (int l = 0; l < depth; ++l) sum = sum + a(i, l) * b.get(l, j);
  return sum;
}
