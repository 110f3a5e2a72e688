// Block Jacobi iterations: two-sided for a Hermitian matrix's eigenvectors, and one-sided to make
// a matrix's columns orthogonal.
//
// Columns form bands, which meet in a round robin. In each round a block takes one meeting's small
// Hermitian matrix through a sweep of rotations in shared memory. The crew then applies all that
// round's rotations as products. A matrix of up to two bands is a single meeting.
#pragma once

#include "blas.cuh"
#include "rotation.cuh"

constexpr int BAND = 16;

// The columns of two bands, numbered as one run.
struct Meeting {
  int first, second, first_size, size;

  INLINE Meeting(int number, int round, int meetings, int n) {
    first = player_at(number, round, 2 * meetings) * BAND;
    second = player_at(2 * meetings - 1 - number, round, 2 * meetings) * BAND;
    first_size = larger(0, smaller(BAND, n - first));
    size = first_size + larger(0, smaller(BAND, n - second));
  }

  INLINE int operator[](int j) const {
    return j < first_size ? first + j : second + j - first_size;
  }
};

// One block's sweep over the Hermitian g. It makes `turn` the product of its rotations less the
// identity, which keeps the digits of small angles. Returns whether any rotation was needed.
//
// A coupling is cleared if it is above rounding, but counts as needed only from `slack` times that.
template <bool IS_GRAM, typename T>
INLINE bool sweep(Matrix<T> g, Matrix<T> turn, Real<T> slack) {
  using R = Real<T>;
  __shared__ T shared_sines[BAND];
  __shared__ R shared_versines[BAND];
  const auto rotation = [&](int k) { return Rotation<T>{shared_sines[k], shared_versines[k]}; };
  const int n = g.rows, pairs = ceil_div(n, 2), players = 2 * pairs;
  int is_needed = 0;
  for_elements(n, n, [&](int i, int j) { turn(i, j) = {}; });
  for (int round = 0; round < players - 1; ++round) {
    const auto first = [&](int k) { return player_at(k, round, players); };
    // With an odd n, the first pair's second player is n, who is not there.
    const auto second = [&](int k) { return player_at(players - 1 - k, round, players); };
    if (const int k = threadIdx.x; k < pairs) {
      Rotation<T> found;
      if (const int p = first(k), q = second(k); q < n) {
        R a = real_part(g(p, p)), b = real_part(g(q, q));
        const R size = M::abs(g(p, q));
        const R least = IS_GRAM ? negligible_product(a, b) : negligible_coupling(a, b);
        if (size > least) {
          is_needed |= size > slack * least;
          found = found.clearing(g(p, q), a, b);
          g(p, p) = convert<T>(a), g(q, q) = convert<T>(b), g(p, q) = g(q, p) = {};
        }
      }
      shared_sines[k] = found.sine, shared_versines[k] = found.versine;
    }
    __syncthreads();
    // A thread turns the 2 × 2 elements where two pairs cross, and mirrors them.
    for_elements(pairs, pairs / 2, [&](int k, int apart) {
      const int l = k + apart + 1 < pairs ? k + apart + 1 : k + apart + 1 - pairs;
      if (2 * (apart + 1) == pairs && k > l) return;
      const int rows[] = {first(k), second(k)}, columns[] = {first(l), second(l)};
      const auto is_there = [&](int e) { return rows[e / 2] < n && columns[e % 2] < n; };
      auto x =
          unrolled<4>([&](int e) { return is_there(e) ? g(rows[e / 2], columns[e % 2]) : T{}; });
      const auto left = rotation(k).conjugated(), right = rotation(l);
      right.turn(x[0], x[1]), right.turn(x[2], x[3]), left.turn(x[0], x[2]), left.turn(x[1], x[3]);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (!is_there(e)) continue;
        g(rows[e / 2], columns[e % 2]) = x[e];
        g(columns[e % 2], rows[e / 2]) = M::conjugate(x[e]);
      }
    });
    for_elements(n, pairs, [&](int i, int k) {
      const int p = first(k), q = second(k);
      if (shared_sines[k] == T{}) return;
      const T old_x = turn(i, p), old_y = turn(i, q);
      const T x = old_x + convert<T>(i == p), y = old_y + convert<T>(i == q);
      turn(i, p) = old_x + rotation(k).first_change(x, y);
      turn(i, q) = old_y + rotation(k).second_change(x, y);
    });
    __syncthreads();
  }
  return across_block<Largest>(is_needed);
}

struct JacobiPieces {
  Piece turns;         // Each meeting's, side by side.
  Piece busy;          // The count of sweeps that needed a rotation.
  Piece tile, change;  // A block's own, in shared memory.
};

// Makes the square a diagonal, or if ONE_SIDED its columns orthogonal, and v the product of the
// rotations. The largest element of a is near 1. Returns whether that converged.
template <bool ONE_SIDED, typename T>
OUTLINE bool jacobi(Crew& crew, Matrix<T> a, Matrix<T> v, JacobiPieces pieces) {
  const int n = a.rows, meetings = ceil_div(n, 2 * BAND);
  const auto turns = crew.memory<T>(pieces.turns);
  const auto tiles = crew.memory<T>(pieces.tile), changes = crew.memory<T>(pieces.change);
  volatile int& busy = *crew.memory<int>(pieces.busy).data;
  const Real<T> slack = ONE_SIDED ? product_slack<Real<T>>(n) : 2;
  const auto turn_of = [&](int number, int size) {
    return turns.from(0, number * turns.rows, size, size);
  };

  const auto meet = [&](int number, int round) {
    const Meeting both(number, round, meetings, n);
    const auto g = tiles.from(0, 0, both.size, both.size);
    const auto turn = changes.from(0, 0, both.size, both.size);
    if constexpr (ONE_SIDED) {
      const int split = both.first_size;
      const auto x = a.from(0, smaller(both.first, n), n, split);
      const auto y = a.from(0, smaller(both.second, n), n, both.size - split);
      multiply_tile(turn.from(0, 0, split, split), ASSIGN, x.adjoint(), x);
      multiply_tile(turn.from(split, 0, BAND, split), ASSIGN, y.adjoint(), x);
      multiply_tile(turn.from(split, split), ASSIGN, y.adjoint(), y);
      __syncthreads();
    }
    for_elements(g.rows, g.rows, [&](int i, int j) {
      g(i, j) = ONE_SIDED ? turn.mirrored(i, j) : a(both[i], both[j]);
    });
    __syncthreads();
    const bool is_needed = sweep<ONE_SIDED>(g, turn, slack);
    const auto kept = turn_of(number, both.size);
    for_elements(g.rows, g.rows, [&](int i, int j) {
      kept(i, j) = turn(i, j);
      if (!ONE_SIDED) a(both[i], both[j]) = g(i, j);
    });
    return is_needed;
  };

  // A strip of v, or of a one-sided a, is turned from the right. A two-sided a is turned from both
  // sides where two meetings cross, and mirrored.
  const auto apply = [&](int number, int task, int round) {
    const Meeting columns(number, round, meetings, n);
    const bool is_crossing = !ONE_SIDED && task >= meetings;
    const int apart = task - meetings + 1, other = (number + apart) % meetings;
    if (is_crossing && 2 * apart == meetings && other < number) return;
    const Meeting crossed(is_crossing ? other : number, round, meetings, n);
    const auto target = task < meetings ? v : a;
    const int top = task % meetings * 2 * BAND, height = is_crossing ? crossed.size : n - top;
    const auto row = [&](int i) { return is_crossing ? crossed[i] : top + i; };
    const auto tile = tiles.from(0, 0, height, columns.size);
    const auto change = changes.from(0, 0, height, columns.size);
    const auto for_tile = [&](auto visit) {
      for_elements(tile.rows, tile.columns, visit);
      __syncthreads();
    };
    for_tile([&](int i, int j) { tile(i, j) = target(row(i), columns[j]); });
    multiply_tile(change, ASSIGN, tile, turn_of(number, columns.size));
    __syncthreads();
    if (is_crossing) {
      for_tile([&](int i, int j) { tile(i, j) = tile(i, j) + change(i, j); });
      multiply_tile(change, ASSIGN, turn_of(other, height).adjoint(), tile);
      __syncthreads();
    }
    for_elements(tile.rows, tile.columns, [&](int i, int j) {
      const T turned = target(row(i), columns[j]) = tile(i, j) + change(i, j);
      if (is_crossing) target(columns[j], row(i)) = M::conjugate(turned);
    });
  };

  make_identity(crew, v);
  crew.one_block([&] { busy = 0; });
  const u32 tasks = meetings + (ONE_SIDED ? meetings : meetings / 2);
  for (int sweeps = 1; sweeps <= MOST_SWEEPS; ++sweeps) {
    for (int round = 0; round < 2 * meetings - 1; ++round) {
      crew.phase(meetings, [&](u32 number) {
        if (meet(number, round) && threadIdx.x == 0) busy = sweeps;
      });
      crew.phase(meetings * tasks, [&](u32 task) { apply(task / tasks, task % tasks, round); });
    }
    crew.wait();
    if (busy < sweeps) return true;
  }
  return false;
}

// Lists in `order` the places of the keys, from the least up, with ties in their first order.
template <typename R>
OUTLINE void find_order(Crew& crew, Matrix<R> keys, Matrix<int> order) {
  crew.items(keys.rows, [&](int i) {
    const R own = keys(i);
    int place = 0;
    for (int j = 0; j < keys.rows; ++j) place += keys(j) < own || (keys(j) == own && j < i);
    order(place) = i;
  });
}
