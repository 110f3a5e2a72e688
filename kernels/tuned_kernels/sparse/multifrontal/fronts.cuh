// The fronts of a factorisation, as `analysis.py` lays them out, and the order of work on them.
//
// One launch does a whole tree. A block draws its task from a counter and waits only for earlier
// tasks, whose blocks are running or done, so no order of blocks can deadlock.
#pragma once

#include "../../linalg/reflector.cuh"
#include "../matrix.cuh"
#include "collectives.cuh"

constexpr int PANEL = 16;
constexpr int MOST_THREADS = 256;

// A dense matrix. Its first rows are the sparse matrix's, and then come those of each child.
// Columns are numbered in the order of their elimination.
struct Front {
  i64 pivots;  // Its first columns, which no later front has.
  i64 steps;   // The columns that it eliminates: the pivots, or all if it is very tall.
  i64 height, width;
  i64 own_rows;
  i64 passed_rows;  // So many after the pivots' rows go to its parent. Any others are zero.
  i64 first_pivot, first_step, first_row, first_column, first_strip;
  i64 stored_at, matrix_at, vector_at;
  i64 parent, row_in_parent;
  i64 children_begin, children_end;
  i64 level_begin, level_end;  // The fronts that are as far from their root as it is.
};

struct Structure {
  const Front* fronts;
  const i32* owners;         // The front of each strip.
  const i32* front_columns;  // Those that are no pivots, in order.
  const i32* row_order;      // The caller's number for each row. Empty rows come last.
  const i32* column_order;
  const i32 *pointers, *indices;  // The pattern as CSR, in these orders.
  const i32* sources;             // Where each entry's value is. -1 stands for 1, and -2 for -1.
  i64 count;

  INLINE i32 column(const Front& front, i32 j) const {
    return j < front.pivots ? front.first_pivot + j
                            : front_columns[front.first_column + j - front.pivots];
  }

  // The child that passes a row which is not one of the front's own.
  INLINE const Front& child_with(const Front& front, i32 row) const {
    const auto has_begun = [&](i64 child) { return fronts[child].row_in_parent <= row; };
    return fronts[partition_point(front.children_begin, front.children_end, has_begun) - 1];
  }
};

// Column-major, so that a thread for each row reads and writes with its neighbours.
template <typename T>
struct Dense {
  T* data;
  i64 stride;

  INLINE T& operator()(i32 row, i32 column) const { return data[row + column * stride]; }
  INLINE Dense from_column(i32 column) const { return {data + column * stride, stride}; }
};

// What stays of a front: the columns that it eliminated, and the pivots' rows of the others.
template <typename T>
struct Stored {
  Dense<T> panels, rest;  // `rest` starts after the pivots.

  INLINE Stored(T* all, const Front& front)
      : panels{all + front.stored_at, front.height},
        rest{panels.from_column(front.pivots).data,
             front.steps > front.pivots ? front.height : front.pivots} {}
};

// A count of finished work, which starts as zero. All the threads of a block call its functions.
struct Counter {
  u64* count;

  // What the counted blocks wrote can then be read. Returns the count to the first thread.
  INLINE u64 await(u64 least, u64 known = 0) const {
    if (threadIdx.x == 0 && known < least) {
      while ((known = *static_cast<volatile u64*>(count)) < least) __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
    return known;
  }

  INLINE void raise() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(count, u64(1));
    }
  }
};

// `counters` starts as zeros: the tickets drawn, the tasks finished, and any of the kernel's own.
struct Task {
  i64 ticket, number;
  Front front;

  template <typename FrontOf>
  static INLINE const Task& draw(const Structure& structure, u64* counters, FrontOf front_of) {
    __shared__ Task task;
    if (threadIdx.x == 0) {
      task.ticket = atomicAdd(counters, u64(1));
      task.number = front_of(task.ticket);
      task.front = structure.fronts[task.number];
    }
    __syncthreads();
    return task;
  }
};
