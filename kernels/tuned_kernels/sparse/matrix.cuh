// Vectors, and the places of a sparse matrix's entries. `matrix.py` makes the arguments.
//
// No pointer or index is trusted: a bad one is reported, and stands for no entry.
#pragma once

#include "bounds.cuh"
#include "rows.cuh"

template <typename T>
struct Vector {
  using Element = T;

  T* data;
  i64 stride, size;

  INLINE T& operator[](i64 i) const { return data[i * stride]; }
};

INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

INLINE i64 clamped(i64 value, i64 least, i64 most) {
  return value < least ? least : value > most ? most : value;
}

// The first number in [begin, end) that is not `is_before`, or else `end`.
template <typename Number, typename Test>
INLINE Number partition_point(Number begin, Number end, Test is_before) {
  while (begin < end) {
    const Number middle = begin + (end - begin) / 2;
    if (is_before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

struct Span {
  i64 begin, end;
};

struct Place {
  i64 row, column;
  bool is_valid;
};

// CSR. CSC is its transpose, which only `place` undoes.
template <typename Index>
struct Compressed {
  Vector<Index> pointers, indices;
  Bounds pointer_bounds, index_bounds;
  u64 is_transposed;

  INLINE i64 rows() const { return pointers.size - 1; }
  INLINE i64 entries() const { return indices.size; }

  // A row's entries. It has none if its pointers are bad.
  INLINE Span span(i64 row) const {
    const i64 begin = pointers[row], end = pointers[row + 1];
    const i64 latest_begin = row ? end : 0;
    const bool is_short = row == rows() - 1 && end != entries();
    if (pointer_bounds.contain(end) && begin >= 0 && begin <= latest_begin && !is_short) {
      return {begin, end};
    }
    Bounds broken = pointer_bounds;
    i64 index = end;
    if (broken.contain(end)) {
      broken.size = is_short ? end : latest_begin + 1;
      index = is_short ? entries() - 1 : begin;
    }
    broken.report(index);
    return {0, 0};
  }

  INLINE bool admits(i64 column) const {
    if (!index_bounds.contain(column)) index_bounds.report(column);
    return index_bounds.contain(column);
  }

  // A kernel that gives each entry a thread has one for each row too, and all of them call this.
  INLINE Place place(i64 thread) const {
    if (thread < rows()) span(thread);
    if (thread >= entries()) return {};
    const i64 row =
        partition_point<i64>(1, rows(), [&](i64 r) { return pointers[r] <= thread; }) - 1;
    const i64 column = indices[thread];
    if (!admits(column)) return {};
    return is_transposed ? Place{column, row, true} : Place{row, column, true};
  }
};

// COO.
template <typename Index>
struct Coordinates {
  Vector<Index> row_of, column_of;
  Bounds row_bounds, column_bounds;

  INLINE i64 entries() const { return row_of.size; }

  INLINE Place place(i64 thread) const {
    if (thread >= entries()) return {};
    const i64 row = row_of[thread], column = column_of[thread];
    if (!row_bounds.contain(row)) {
      row_bounds.report(row);
    } else if (!column_bounds.contain(column)) {
      column_bounds.report(column);
    } else {
      return {row, column, true};
    }
    return {};
  }
};

// A key is a place as one number, with the row above `column_bits`. Keys order as CSR entries do.
INLINE u64 key_of(i64 row, i64 column, i64 column_bits) { return u64(row) << column_bits | column; }
INLINE i64 row_in(u64 key, i64 column_bits) { return key >> column_bits; }
INLINE i64 column_in(u64 key, i64 column_bits) { return key & ((u64(1) << column_bits) - 1); }

// The number of sorted `keys` that are below `key`.
INLINE i64 rank_among(const Vector<u64>& keys, u64 key) {
  return partition_point<i64>(0, keys.size, [&](i64 i) { return keys[i] < key; });
}
