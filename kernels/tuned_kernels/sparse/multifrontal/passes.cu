// The passes of a solve. A block has one front and W right-hand sides.
//
// With F for L or Q, `eliminate` applies the inverse of F from the leaves up, and `substitute` that
// of U or R from the roots down. Their adjoints go the other way. Between two passes the unknowns
// are in the order of their elimination.
#include "elimination.cuh"
#include "reflection.cuh"

// `given` counts as zero after its rows, which stretching may have added to.
template <typename Given>
struct Sides {
  using T = typename Given::Element;

  Given given;
  T *out, *workspace;
  u64* counters;
  i64 given_rows, out_rows, width;
  i64 workspace_rows;  // Each group of W right-hand sides has its own.
};

// A block's front, and its right-hand sides there. It begins once the level before is done.
template <int W, typename Given>
struct Visit {
  using T = typename Given::Element;

  const Sides<Given>& sides;
  const i64 groups;
  const Task& task;
  const Front& front;
  const i64 group;
  const Dense<T> strip;

  INLINE Visit(const Structure& structure, const Sides<Given>& sides, bool is_upwards)
      : sides(sides),
        groups((sides.width + W - 1) / W),
        task(Task::draw(structure, sides.counters,
                        [&](i64 ticket) {
                          const i64 turn = ticket / groups;
                          return is_upwards ? turn : structure.count - 1 - turn;
                        })),
        front(task.front),
        group(task.ticket % groups),
        strip(strip_of(front)) {
    done().await(groups * (is_upwards ? front.level_begin : structure.count - front.level_end));
  }

  INLINE Counter done() const { return {sides.counters + 1}; }

  INLINE Dense<T> strip_of(const Front& other) const {
    return {sides.workspace + (group * sides.workspace_rows + other.vector_at) * W,
            larger(other.height, other.width)};
  }

  INLINE Array<T, W> given(i64 row) const {
    return unrolled<W>([&](int w) {
      const bool exists = row < sides.given_rows && group * W + w < sides.width;
      return exists ? sides.given.read({u64(row), u64(group * W + w)}) : T{};
    });
  }

  INLINE Array<T, W> solved(i64 row) const {
    return unrolled<W>([&](int w) {
      return group * W + w < sides.width ? sides.out[row * sides.width + group * W + w] : T{};
    });
  }

  INLINE void put(i64 row, const Array<T, W>& values) const {
#pragma unroll
    for (int w = 0; w < W; ++w) {
      if (group * W + w < sides.width) sides.out[row * sides.width + group * W + w] = values[w];
    }
  }

  INLINE Array<T, W> row_of(const Front& other, i32 row) const {
    return unrolled<W>([&](int w) { return strip_of(other)(row, w); });
  }

  // Sets the strip's first rows, and ends with a barrier.
  template <typename Make>
  INLINE void begin(i32 rows, Make make) const {
    for (i32 i = threadIdx.x; i < rows; i += blockDim.x) {
      const Array<T, W> row = make(i);
#pragma unroll
      for (int w = 0; w < W; ++w) strip(i, w) = row[w];
    }
    __syncthreads();
  }

  // Writes the strip's first rows to the result.
  template <typename Target>
  INLINE void finish(i32 rows, Target target) const {
    for (i32 i = threadIdx.x; i < rows; i += blockDim.x) put(target(i), row_of(front, i));
    done().raise();
  }

  // Solves for the unknowns `first` to `end`, and leaves them in `head` too.
  template <bool IS_UPPER, typename Element>
  INLINE void solve(Head<T, W>& head, i32 first, i32 end, Element element) const {
    head.for_each(end - first, [&](i32 p, i32 w) { head.rows[p][w] = strip(first + p, w); });
    head.template solve<IS_UPPER, Diagonal::divisors>(
        end - first, [&](i32 p, i32 q) { return element(first + p, first + q); });
    head.for_each(end - first, [&](i32 p, i32 w) { strip(first + p, w) = head.rows[p][w]; });
  }
};

template <int W, typename Given, typename Factors>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    eliminate(Structure structure, Sides<Given> sides, Factors factors) {
  __shared__ Head<typename Factors::T, W> head;
  const Visit<W, Given> visit(structure, sides, true);
  const Front& front = visit.front;
  visit.begin(front.height, [&](i32 i) {
    if (i < front.own_rows) return visit.given(structure.row_order[front.first_row + i]);
    const Front& child = structure.child_with(front, i);
    return visit.row_of(child, child.pivots + i - child.row_in_parent);
  });
  for (i32 number = 0; number < ceil_div(front.steps, PANEL); ++number) {
    Factors::Method::apply(factors.panel(front, number), visit.strip, head);
  }
  visit.finish(front.pivots, [&](i32 i) { return front.first_pivot + i; });
}

template <int W, typename Given, typename Factors>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    eliminate_adjoint(Structure structure, Sides<Given> sides, Factors factors, i64 empty_rows) {
  using T = typename Factors::T;
  __shared__ Head<T, W> head;
  const Visit<W, Given> visit(structure, sides, false);
  const Front& front = visit.front;
  for (i64 i = visit.task.number * blockDim.x + threadIdx.x; i < empty_rows;
       i += structure.count * blockDim.x) {
    visit.put(structure.row_order[sides.out_rows - 1 - i], {});
  }
  visit.begin(front.height, [&](i32 i) {
    const i32 passed = i - front.pivots;
    if (passed < 0) return visit.given(front.first_pivot + i);
    if (passed >= front.passed_rows) return Array<T, W>{};
    return visit.row_of(structure.fronts[front.parent], front.row_in_parent + passed);
  });
  for (i32 number = ceil_div(front.steps, PANEL) - 1; number >= 0; --number) {
    Factors::Method::apply_adjoint(factors.panel(front, number), visit.strip, head);
  }
  visit.finish(front.own_rows, [&](i32 i) { return structure.row_order[front.first_row + i]; });
}

template <int W, typename Given>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    substitute(Structure structure, Sides<Given> sides, typename Given::Element* factors) {
  using T = typename Given::Element;
  __shared__ Head<T, W> head;
  const Visit<W, Given> visit(structure, sides, false);
  const Front& front = visit.front;
  const Stored<T> upper(factors, front);
  const i32 pivots = front.pivots;
  const auto unknown = [&](i32 j) { return structure.column_order[structure.column(front, j)]; };
  visit.begin(front.width, [&](i32 j) {
    return j < pivots ? visit.given(front.first_pivot + j) : visit.solved(unknown(j));
  });
  subtract_product<W>(visit.strip, 0, pivots, front.width - pivots, upper.rest,
                      [&](i32 q, int w) { return visit.strip(pivots + q, w); });
  __syncthreads();
  for (i32 first = (pivots - 1) / PANEL * PANEL; first >= 0; first -= PANEL) {
    const i32 end = smaller(first + PANEL, pivots);
    visit.template solve<true>(head, first, end, upper.panels);
    head.update(visit.strip, 0, first, end - first, upper.panels.from_column(first));
  }
  visit.finish(pivots, unknown);
}

template <int W, typename Given>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    substitute_adjoint(Structure structure, Sides<Given> sides, typename Given::Element* factors) {
  using T = typename Given::Element;
  __shared__ Head<T, W> head;
  const Visit<W, Given> visit(structure, sides, true);
  const Front& front = visit.front;
  const Stored<T> upper(factors, front);
  const i32 pivots = front.pivots;
  visit.begin(front.width, [&](i32 j) {
    const i32 column = structure.column(front, j);
    Array<T, W> sum = j < pivots ? visit.given(structure.column_order[column]) : Array<T, W>{};
    for (i64 number = front.children_begin; number < front.children_end; ++number) {
      const Front& child = structure.fronts[number];
      const i32* const listed = structure.front_columns + child.first_column;
      const i32 length = child.width - child.pivots;
      const i32 at = partition_point(0, length, [&](i32 n) { return listed[n] < column; });
      if (at == length || listed[at] != column) continue;
      sum = Each<Sum, T, W>::combine(sum, visit.row_of(child, child.pivots + at));
    }
    return sum;
  });
  const auto lower = [&](i32 j, i32 i) {
    return M::conjugate(j < pivots ? upper.panels(i, j) : upper.rest(i, j - pivots));
  };
  for (i32 first = 0; first < pivots; first += PANEL) {
    const i32 end = smaller(first + PANEL, pivots);
    visit.template solve<false>(head, first, end, lower);
    head.update(visit.strip, end, front.width, end - first,
                [&](i32 j, i32 q) { return lower(j, first + q); });
  }
  visit.finish(pivots, [&](i32 i) { return front.first_pivot + i; });
}
