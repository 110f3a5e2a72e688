// QR by reflectors, which are stored below the diagonal of r as LAPACK stores them.
//
// In shared memory they are applied one by one. In global memory a panel's are applied together, as
// 1 - v t v^H, where the inverse of t is the upper triangle of v^H v with 1 / tau on its diagonal.
#pragma once

#include "blas.cuh"
#include "reflector.cuh"

// One block applies the reflector whose tail is below the first element of `v`.
template <typename T>
OUTLINE void reflect(Matrix<T> v, T tau, Matrix<T> c) {
  for_teams(c.columns, c.rows, [&](int j, Team team) {
    const auto direction = [&](int i) { return i ? v(i) : convert<T>(1); };
    T weight = {};
#pragma unroll 4
    for (int i = team.lane; i < c.rows; i += team.lanes) {
      weight = weight + M::conjugate(direction(i)) * c(i, j);
    }
    weight = tau * team.sum(weight);
#pragma unroll 1
    for (int first = team.lane; first < c.rows; first += 4 * team.lanes) {
      const auto row = [&](int e) { return first + e * team.lanes; };
      const auto made = unrolled<4>(
          [&](int e) { return row(e) < c.rows ? c(row(e), j) - direction(row(e)) * weight : T{}; });
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (row(e) < c.rows) c(row(e), j) = made[e];
      }
    }
  });
  __syncthreads();
}

template <typename T>
INLINE void reduce_panel(Matrix<T> panel, Matrix<T> taus) {
  for (int k = 0; k < smaller(panel.rows, panel.columns); ++k) {
    const auto column = panel.from(k, k);
    const T head = column(0);
    Real<T> largest = 0, tail = 0;
    for_range(0, column.rows, [&](int i) { largest = M::maximum(largest, extent(column(i))); });
    const Real<T> scale = unit_scale(across_block<Largest>(largest));
    for_range(1, column.rows, [&](int i) { tail += squared(column(i) * scale); });
    const Reflector<T> reflector(head, across_block<Sum>(tail), scale);
    for_range(0, column.rows,
              [&](int i) { column(i) = i ? reflector.direction(column(i)) : reflector.beta; });
    if (threadIdx.x == 0) taus(k) = reflector.tau;
    __syncthreads();
    reflect(column, M::conjugate(reflector.tau), column.from(0, 1));
  }
}

// `reduce_panel` by a whole crew, with one phase for each column. A task applies a reflector to its
// run of rows, and then notes that run's share of the sums that make the next.
template <typename T>
class TallPanel {
 public:
  INLINE TallPanel(Matrix<T> panel, Matrix<T> taus, Matrix<T> spare)
      : panel(panel), taus(taus), spare(spare), runs(runs_in(panel.rows)) {}

  OUTLINE void reduce(Crew& crew) const {
    const int height = ceil_div(panel.rows, runs);
    for (int k = 0; k <= panel.columns; ++k) {
      crew.phase(runs, [&](u32 run) {
        const int end = smaller<int>((run + 1) * height, panel.rows);
        const auto below = [&](int pivot) {
          const int top = run ? run * height : pivot + 1;
          return panel.from(top, pivot, end - top);
        };
        if (k > 0) reflect_run(k - 1, run, below(k - 1));
        if (k < panel.columns) note_run(k, run, below(k));
      });
    }
  }

 private:
  using R = Real<T>;
  Matrix<T> panel, taus, spare;
  int runs;

  // A run's notes on column k are two columns: the products of its scaled tail with each column
  // that is left, and that scale. After the last run's comes a copy of row k.
  INLINE Matrix<T> notes(int k, int run) const { return spare.from(0, 4 * run + k % 2 * 2); }

  INLINE void note_run(int k, int run, Matrix<T> rows) const {
    R largest = run ? 0 : extent(panel(k, k));
    for_range(0, rows.rows, [&](int i) { largest = M::maximum(largest, extent(rows(i))); });
    const R scale = unit_scale(across_block<Largest>(largest));
    for_teams(rows.columns, rows.rows, [&](int j, Team team) {
      T sum = {};
#pragma unroll 8
      for (int i = team.lane; i < rows.rows; i += team.lanes) {
        sum = sum + M::conjugate(rows(i) * scale) * (rows(i, j) * (j ? 1 : scale));
      }
      sum = team.sum(sum);
      if (team.lane) return;
      notes(k, run)(j) = sum;
      if (j == 0) notes(k, run)(0, 1) = convert<T>(scale);
      if (run == 0) notes(k, runs)(j) = panel(k, k + j);
    });
  }

  INLINE void reflect_run(int k, int run, Matrix<T> rows) const {
    __shared__ T shared_sums[PANEL];
    const auto scale_of = [&](int each) { return real_part(notes(k, each)(0, 1)); };
    R scale = scale_of(0);
    for_range(0, runs, [&](int each) { scale = smaller(scale, scale_of(each)); });
    scale = -across_block<Largest>(-scale);
    for_teams(rows.columns, runs * 8, [&](int j, Team team) {
      T sum = {};
#pragma unroll 4
      for (int each = team.lane; each < runs; each += team.lanes) {
        const R ratio = scale / scale_of(each);
        sum = sum + notes(k, each)(j) * (j ? ratio : ratio * ratio);
      }
      sum = team.sum(sum);
      if (team.lane == 0) shared_sums[j] = sum;
    });
    __syncthreads();
    const auto head = notes(k, runs);
    const Reflector<T> reflector(head(0), real_part(shared_sums[0]), scale);
    for_range(1, rows.columns, [&](int j) {
      shared_sums[j] = M::conjugate(reflector.tau) * (head(j) + reflector.overlap(shared_sums[j]));
      if (run == 0) panel(k, k + j) = head(j) - shared_sums[j];
    });
    if (run == 0 && threadIdx.x == 0) panel(k, k) = reflector.beta, taus(k) = reflector.tau;
    __syncthreads();
    for_range(0, rows.rows, [&](int i) {
      const T direction = rows(i) = reflector.direction(rows(i));
#pragma unroll 1
      for (int left = 1; left < rows.columns; left += 8) {
        const auto old =
            unrolled<8>([&](int e) { return rows(i, smaller(left + e, rows.columns - 1)); });
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          if (left + e < rows.columns)
            rows(i, left + e) = old[e] - direction * shared_sums[left + e];
        }
      }
    });
    __syncthreads();
  }
};

struct HouseholderPieces {
  Piece taus, directions, overlaps, weights, spare;
};

template <typename T>
class Householder {
 public:
  INLINE Householder(Crew& crew, const HouseholderPieces& pieces)
      : crew(crew),
        taus(crew.memory<T>(pieces.taus)),
        directions(crew.memory<T>(pieces.directions)),
        overlaps(crew.memory<T>(pieces.overlaps)),
        weights(crew.memory<T>(pieces.weights)),
        spare(crew.memory<T>(pieces.spare)) {}

  OUTLINE void factor(Matrix<T> a) {
    const int width = crew.in_shared ? a.columns : PANEL;
    for (int k = 0; k < taus.rows; k += width) {
      const auto panel = a.from(k, k, a.rows, width);
      if (!crew.in_shared && runs_in(panel.rows) > 1) {
        TallPanel<T>(panel, taus.from(k, 0), spare).reduce(crew);
      } else {
        crew.one_block([&] { reduce_panel(panel, taus.from(k, 0)); });
      }
      apply_panel(a, k, a.from(k, k + panel.columns), true);
    }
  }

  // c = q c, for the matrix that was factored last. If c is diagonal, its zeros are passed over.
  OUTLINE void apply(Matrix<T> factored, Matrix<T> c, bool is_diagonal) {
    const auto target = [&](int k) { return c.from(k, is_diagonal ? k : 0); };
    if (crew.in_shared) {
      crew.one_block([&] {
        for (int k = taus.rows - 1; k >= 0; --k) reflect(factored.from(k, k), taus(k), target(k));
      });
      return;
    }
    for (int k = (ceil_div(taus.rows, PANEL) - 1) * PANEL; k >= 0; k -= PANEL) {
      apply_panel(factored, k, target(k), false);
    }
  }

 private:
  Crew& crew;
  Matrix<T> taus, directions, overlaps, weights, spare;

  OUTLINE void apply_panel(Matrix<T> factored, int k, Matrix<T> c, bool is_adjoint) {
    if (!c.columns) return;
    const int count = smaller(PANEL, taus.rows - k);
    const auto v = directions.from(0, 0, c.rows, count), t = overlaps.from(0, 0, count, count);
    const auto w = weights.from(0, 0, count, c.columns);
    // A reflector with no tau does nothing, and so does one with no direction.
    crew.elements(v.rows, count, [&](int i, int j) {
      v(i, j) = i > j ? factored(k + i, k + j) : convert<T>(i == j && taus(k + j) != T{});
    });
    multiply_deep(crew, t, v.adjoint(), v, spare);
    multiply_deep(crew, w, v.adjoint(), c, spare);
    crew.items(count, [&](int j) {
      t(j, j) = taus(k + j) == T{} ? convert<T>(1) : M::divide(convert<T>(1), taus(k + j));
    });
    is_adjoint ? solve_lower(crew, t.adjoint(), w, STORED) : solve_upper(crew, t, w);
    multiply(crew, c, SUBTRACT, v, w);
  }
};
