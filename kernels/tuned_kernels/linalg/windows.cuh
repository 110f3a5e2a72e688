// Iterating on matrices that lie in global memory.
//
// In each round, one block copies a window of the diagonal into shared memory, works there, and
// gathers its rotations in two small orthogonal matrices. The whole crew then multiplies the rest
// of the window's rows and columns by those. Any block may lead a round, so all that one round
// tells the next is in `Progress`.
#pragma once

#include "blas.cuh"
#include "reordering.cuh"
#include "shifted_qr.cuh"

// A chain has a bulge for each 8 lines of a window, which has from 16 to 64.
constexpr int LINES_PER_BULGE = 8, MOST_BULGES = 8, STRIP = 16;

struct Iteration {
  Sweep sweep;
  int step;  // The sweep's next step, or 0 between sweeps.
  int stalled;
};

// `schur_problems.py` makes room for it.
template <typename R>
struct Progress {
  Shifts<R> shifts[MOST_BULGES];
  Iteration iteration;
  int top, size;  // Of the last window.
};
static_assert(sizeof(Progress<double>) <= 320);

struct WindowPieces {
  Piece a, b, q, z, left, right, progress;
};

template <typename T>
class Windows {
  using R = Real<T>;

 public:
  INLINE Windows(Crew& crew, const Pencil<T>& whole, const WindowPieces& pieces)
      : crew(crew),
        whole(whole),
        room{crew.memory<T>(pieces.a), crew.memory<T>(pieces.b), crew.memory<T>(pieces.q),
             crew.memory<T>(pieces.z)},
        left(crew.memory<T>(pieces.left)),
        right(crew.memory<T>(pieces.right)),
        progress(*crew.memory<Progress<R>>(pieces.progress).data) {}

  // As `iterate`. One block calls `fail()` if it does not converge.
  template <typename Fail>
  INLINE void converge(i64& cell, Fail fail) {
    crew.items(1, [&](int) { progress.iteration = {{0, whole.a.rows - 1}}; });
    run(cell, [&] { return iterate_once(); }, fail);
  }

  // As `move_chosen_up`.
  template <typename Fail>
  INLINE void reorder(i64& cell, int* chosen, Fail fail) {
    run(cell, [&] { return move_once(chosen); }, fail);
  }

 private:
  enum Outcome { WORKED, FINISHED, FAILED };

  Crew& crew;
  const Pencil<T>& whole;
  Pencil<T> room;
  Matrix<T> left, right;
  Progress<R>& progress;

  template <typename Lead, typename Fail>
  INLINE void run(i64& cell, Lead lead, Fail fail) {
    const auto goes_on = [&] {
      const Outcome outcome = lead();
      if (outcome == FAILED) fail();
      return outcome == WORKED;
    };
    repeat(crew, cell, goes_on, [&] { update_the_rest(); });
  }

  OUTLINE Outcome iterate_once() const {
    Iteration now = progress.iteration;
    Sweep& sweep = now.sweep;
    const int side = room.a.rows;
    if (now.step == 0) {
      for (;; --sweep.high, now.stalled = 0) {
        if (sweep.high <= 0) return FINISHED;
        sweep.low = split(whole, sweep.high, now.stalled);
        if (sweep.low < sweep.high) break;
      }
      if (sweep.high - sweep.low < side) {
        const auto window = open(sweep.low, sweep.high + 1, true);
        if (!iterate(window)) return FAILED;
        return close(window, sweep.low, {{0, sweep.low - 1}});
      }
      if (const int infinite = last_infinite(whole, sweep.low, sweep.high); infinite >= 0) {
        const int top = larger(infinite - 1, sweep.low);
        const auto window = open(top, smaller(top + side, sweep.high + 1), true);
        push_infinite(window, infinite - top, sweep.low - top, sweep.high - top);
        return close(window, top, now);
      }
      if (++now.stalled > MOST_STALLED) return FAILED;
      sweep.bulges = side / LINES_PER_BULGE;
      find_shifts(sweep, now.stalled);
    }
    // The window starts at the last bulge's column, and the first bulge stops short of its end.
    const int top = sweep.low + larger(now.step - BULGE * (sweep.bulges - 1) - 1, 0);
    const int end = smaller(top + side, sweep.high + 1);
    const int until = end > sweep.high ? sweep.steps() : end - BULGE - sweep.low;
    const auto window = open(top, end, true);
    chase(window, {sweep.low - top, sweep.high - top, sweep.bulges}, progress.shifts, now.step,
          until);
    now.step = end > sweep.high ? 0 : until;
    return close(window, top, now);
  }

  // They are the eigenvalues of the active block's last lines.
  INLINE void find_shifts(Sweep sweep, int stalled) const {
    const int count = 2 * sweep.bulges;
    const auto corner = open(sweep.high + 1 - count, sweep.high + 1, false);
    const bool are_found = stalled % 6 && iterate(corner);
    by_one_thread([&] {
      Shifts<R>* next = progress.shifts;
      if (!are_found) {
        for (int k = 0; k < count; k += 2)
          *next++ = exceptional_shifts(whole, sweep.high - k, stalled / 6);
        return;
      }
      Complex<R> single = {};
      bool has_single = false;
      for (int k = count - 1; k >= 0; --k) {
        const T diagonal = corner.a(k, k);
        if (k > 0 && corner.a(k, k - 1) != T{}) {
          *next++ = usual_shifts(corner, k--);
          continue;
        }
        const auto value =
            as_complex(corner.is_pair() ? over_pivot(corner, diagonal, k) : diagonal);
        if (has_single) *next++ = {single, value};
        single = value, has_single = !has_single;
      }
    });
  }

  // The window is around the first chosen line that is not yet in place, and cuts no 2 × 2 block.
  OUTLINE Outcome move_once(int* chosen) const {
    const int n = whole.a.rows, side = room.a.rows;
    const auto first_with = [&](int mark, int begin) {
      return n - 1 -
             largest_key(begin, n, [&](int k) { return chosen[k] == mark ? n - 1 - k : -1; });
    };
    const int gap = first_with(0, 0), next = first_with(1, gap);
    if (next == n) return FINISHED;
    const auto uncut = [&](int k) { return k - (k > 0 && k < n && whole.a(k, k - 1) != T{}); };
    const int top = uncut(larger(gap, next - side / 2));
    const auto window = open(top, uncut(smaller(top + side, n)), true);
    return move_chosen_up(window, chosen + top) ? close(window, top, {}) : FAILED;
  }

  // Several loads are in flight for each thread, as the whole crew waits for this.
  static OUTLINE void move(Matrix<T> to, Matrix<T> from) {
    constexpr int AT_ONCE = 4;
    for_elements(to.rows, ceil_div(to.columns, AT_ONCE), [&](int i, int group) {
      const auto column = [&](int e) { return smaller(group * AT_ONCE + e, to.columns - 1); };
      const auto elements = unrolled<AT_ONCE>([&](int e) { return from(i, column(e)); });
#pragma unroll
      for (int e = 0; e < AT_ONCE; ++e) to(i, column(e)) = elements[e];
    });
  }

  OUTLINE Pencil<T> open(int top, int end, bool has_vectors) const {
    const int size = end - top, vectors = has_vectors ? size : 0;
    const Pencil<T> window = {room.a.from(0, 0, size, size),
                              room.b.from(0, 0, size, size),
                              room.q.from(0, 0, vectors, vectors),
                              room.z.from(0, 0, vectors, vectors),
                              whole.largest,
                              whole.least_pivot,
                              !has_vectors};
    __syncthreads();
    move(window.a, whole.a.from(top, top));
    move(window.b, whole.b.from(top, top));
    for_elements(vectors, vectors, [&](int i, int j) {
      window.z(i, j) = convert<T>(i == j);
      if (window.is_pair()) window.q(i, j) = convert<T>(i == j);
    });
    __syncthreads();
    return window;
  }

  OUTLINE Outcome close(const Pencil<T>& window, int top, Iteration next) const {
    const int size = window.a.rows;
    by_one_thread([&] { progress.iteration = next, progress.top = top, progress.size = size; });
    move(whole.a.from(top, top, size, size), window.a);
    move(right.from(0, 0, size, size), window.z);
    if (window.is_pair()) {
      move(whole.b.from(top, top, size, size), window.b);
      move(left.from(0, 0, size, size), window.q);
    }
    return WORKED;
  }

  // For each matrix there are the rows above the window, the columns after it, and the vectors.
  // The count of tasks may not depend on the window, so some have nothing to do.
  OUTLINE void update_the_rest() const {
    const int parts = whole.is_pair() ? 6 : 3;
    crew.tiles(whole.a.rows, parts, STRIP, 1, [&](int first, int part) {
      const int top = progress.top, size = progress.size;
      const Matrix<T>& m = part < 3 ? whole.a : whole.b;
      const Matrix<T>& of_rows = whole.is_pair() ? left : right;
      Matrix<T> lines = m.from(0, top, top), factor = right;
      if (part % 3 == 1)
        lines = m.transposed().from(top + size, top), factor = of_rows.conjugated();
      if (part == 2) lines = whole.z.from(0, top);
      if (part == 5) lines = whole.q.from(0, top), factor = left;
      if (first >= lines.rows) return;
      lines = lines.from(first, 0, STRIP, size);
      const auto before = room.a.from(0, 0, lines.rows, size);
      move(before, lines);
      __syncthreads();
      multiply_tile(lines, ASSIGN, before, factor.from(0, 0, size, size));
    });
  }
};
