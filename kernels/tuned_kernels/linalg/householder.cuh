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

struct HouseholderPieces {
  Piece taus, directions, overlaps, weights;
};

template <typename T>
class Householder {
 public:
  INLINE Householder(Crew& crew, const HouseholderPieces& pieces)
      : crew(crew),
        taus(crew.memory<T>(pieces.taus)),
        directions(crew.memory<T>(pieces.directions)),
        overlaps(crew.memory<T>(pieces.overlaps)),
        weights(crew.memory<T>(pieces.weights)) {}

  OUTLINE void factor(Matrix<T> a) {
    const int width = crew.in_shared ? a.columns : PANEL;
    for (int k = 0; k < taus.rows; k += width) {
      const auto panel = a.from(k, k, a.rows, width);
      crew.one_block([&] { reduce_panel(panel, taus.from(k, 0)); });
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
  Matrix<T> taus, directions, overlaps, weights;

  OUTLINE void apply_panel(Matrix<T> factored, int k, Matrix<T> c, bool is_adjoint) {
    if (!c.columns) return;
    const int count = smaller(PANEL, taus.rows - k);
    const auto v = directions.from(0, 0, c.rows, count), t = overlaps.from(0, 0, count, count);
    const auto w = weights.from(0, 0, count, c.columns);
    // A reflector with no tau does nothing, and so does one with no direction.
    crew.elements(v.rows, count, [&](int i, int j) {
      v(i, j) = i > j ? factored(k + i, k + j) : convert<T>(i == j && taus(k + j) != T{});
    });
    multiply(crew, t, ASSIGN, v.adjoint(), v);
    multiply(crew, w, ASSIGN, v.adjoint(), c);
    crew.items(count, [&](int j) {
      t(j, j) = taus(k + j) == T{} ? convert<T>(1) : M::divide(convert<T>(1), taus(k + j));
    });
    is_adjoint ? solve_lower(crew, t.adjoint(), w, STORED) : solve_upper(crew, t, w);
    multiply(crew, c, SUBTRACT, v, w);
  }
};
