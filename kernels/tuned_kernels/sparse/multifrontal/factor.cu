// The numeric factorisation. A block has one strip of PANEL columns of one front.
//
// It gathers the strip, applies the front's earlier panels as they are finished, and factors the
// strip if that is a panel itself. So a large front has many blocks, and a panel is factored while
// later strips catch up. No two blocks add to one element, and so every run gives the same bits.
#include "elimination.cuh"
#include "reflection.cuh"

// The eliminated columns fill whole strips, and so do the others.
INLINE i32 padded_column(const Front& front, i32 j) {
  return j < front.steps ? j : j - front.steps + ceil_div(front.steps, PANEL) * PANEL;
}

// Each row of a front is one row of the matrix or of a child, with some of the front's columns.
template <typename T>
INLINE void gather(const Structure& structure, const Front& front, const i32* columns,
                   const Vector<T>& values, T* workspace, Dense<T> strip) {
  for (i32 i = threadIdx.x; i < front.height; i += blockDim.x) {
    const auto spread = [&](const i32* listed, i32 length, auto value) {
      i32 at = partition_point(0, length, [&](i32 n) { return listed[n] < columns[0]; });
      for (int w = 0; w < PANEL; ++w) {
        strip(i, w) = at < length && listed[at] == columns[w] ? value(at++) : T{};
      }
    };
    if (i < front.own_rows) {
      const i32* const row = structure.pointers + front.first_row + i;
      spread(structure.indices + row[0], row[1] - row[0], [&](i32 at) {
        const i32 source = structure.sources[row[0] + at];
        return source >= 0 ? values[source] : convert<T>(2 * source + 3);
      });
    } else {
      const Front& child = structure.child_with(front, i);
      const i32 pivots = child.pivots, row = pivots + i - child.row_in_parent;
      const i32 zeros = child.steps > pivots ? row - pivots : 0;
      const Dense<T> whole = {workspace + child.matrix_at, child.height};
      const Dense<T> passed = whole.from_column(padded_column(child, pivots));
      spread(structure.front_columns + child.first_column, child.width - pivots,
             [&](i32 at) { return at < zeros ? T{} : passed(row, at); });
    }
  }
}

// A pivot fails if it is zero, or no larger than its column's element of `floors`. `failure` starts
// as zero, and ends as the number of columns from the first such to the end of `column_order`.
template <typename Factors, typename Values, typename Floors>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    factor(Structure structure, Values values, Floors floors, Factors factors,
           typename Factors::T* workspace, u64* counters, i64* failure, i64 all_columns) {
  using T = typename Factors::T;
  using Method = typename Factors::Method;
  __shared__ Head<T, PANEL> head;
  __shared__ i32 columns[PANEL];

  const Task& task = Task::draw(structure, counters, [&](i64 n) { return structure.owners[n]; });
  const Front& front = task.front;
  const Counter strips_done = {counters + 1}, panels_done = {counters + 2 + task.number};
  const i32 number = task.ticket - front.first_strip, panels = ceil_div(front.steps, PANEL);
  const bool is_panel = number < panels;
  const i32 first = is_panel ? number * PANEL : front.steps + (number - panels) * PANEL;
  const i32 count = smaller<i32>(PANEL, (is_panel ? front.steps : front.width) - first);
  if (const i32 w = threadIdx.x; w < PANEL) {
    columns[w] = w < count ? structure.column(front, first + w) : -1;
  }
  const auto strip =
      Dense<T>{workspace + front.matrix_at, front.height}.from_column(number * PANEL);

  strips_done.await(structure.fronts[front.level_begin].first_strip);
  gather(structure, front, columns, values, workspace, strip);
  __syncthreads();
  u64 known = 0;
  for (i32 earlier = 0; earlier < smaller(number, panels); ++earlier) {
    known = panels_done.await(earlier + 1, known);
    Method::apply(factors.panel(front, earlier), strip, head);
  }

  const Stored<T> stored(factors.stored, front);
  if (is_panel) {
    auto panel = factors.panel(front, number);
    panel.columns = strip;
    Method::factor(panel, [&](i32 p, T pivot) {
      if (first + p >= front.pivots) return;
      bool fails = pivot == T{};
      if constexpr (is_given<Floors>) fails |= extent(pivot) <= floors[columns[p]];
      if (fails) atomicMax(failure, all_columns - columns[p]);
    });
    __syncthreads();
  }
  const Dense<T> kept =
      is_panel ? stored.panels.from_column(first) : stored.rest.from_column(first - front.pivots);
  for (i32 i = threadIdx.x; i < (is_panel ? front.height : front.pivots); i += blockDim.x) {
    const auto row = unrolled<PANEL>([&](int w) { return strip(i, w); });
#pragma unroll
    for (int w = 0; w < PANEL; ++w) {
      if (w < count) kept(i, w) = row[w];
    }
  }
  if (is_panel) panels_done.raise();
  strips_done.raise();
}
