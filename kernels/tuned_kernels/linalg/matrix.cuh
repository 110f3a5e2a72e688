// Strided matrices, and batches of them. `matrices.py` makes the arguments.
//
// Sizes, strides and lazy flags are all run-time values, so one kernel serves every layout, and a
// transpose or a reversal is free.
#pragma once

#include "layout.cuh"
#include "scalars.cuh"

// An operand that a call does not have is a matrix with no data and no elements.
template <typename T>
struct Matrix {
  T* data;
  i64 down, across;
  int rows, columns;
  bool is_conjugated, is_negated;

  // The memory of an element, whatever the flags say.
  INLINE T& operator()(int i, int j = 0) const { return data[i * down + j * across]; }

  INLINE T resolve(T element) const {
    if (is_conjugated) element = M::conjugate(element);
    return is_negated ? negate(element) : element;
  }
  INLINE T get(int i, int j = 0) const { return resolve((*this)(i, j)); }
  INLINE void set(int i, int j, T value) const { (*this)(i, j) = resolve(value); }

  // An element of the Hermitian matrix that the lower triangle stands for.
  INLINE T mirrored(int i, int j) const {
    const T lower = get(larger(i, j), smaller(i, j));
    return i == j ? convert<T>(real_part(lower)) : i > j ? lower : M::conjugate(lower);
  }

  // The part from element (i, j) on, of at most the given size.
  INLINE Matrix from(int i, int j, int height = 1 << 30, int width = 1 << 30) const {
    height = smaller(height, rows - i), width = smaller(width, columns - j);
    return {data + i * down + j * across, down, across, height, width, is_conjugated, is_negated};
  }
  INLINE Matrix transposed() const {
    return {data, across, down, columns, rows, is_conjugated, is_negated};
  }
  INLINE Matrix conjugated() const {
    return {data, down, across, rows, columns, is_complex<T> && !is_conjugated, is_negated};
  }
  INLINE Matrix adjoint() const { return transposed().conjugated(); }
  INLINE Matrix upside_down() const {
    return {data + (rows - 1) * down, -down, across, rows, columns, is_conjugated, is_negated};
  }
  // Last row and last column first, which makes an upper triangle a lower one.
  INLINE Matrix reversed() const { return upside_down().transposed().upside_down().transposed(); }
};

template <int RANK>
using Position = Array<u64, RANK>;

template <typename T, int RANK>
struct Batch {
  Matrix<T> first;
  i64 strides[RANK];

  INLINE Matrix<T> operator[](const Position<RANK>& position) const {
    Matrix<T> matrix = first;
#pragma unroll
    for (int d = 0; d < RANK; ++d) matrix.data += position[d] * strides[d];
    return matrix;
  }
};

// The matrices of one launch, which starts at number `first` of the batch.
template <int RANK>
struct Span {
  Shape<u64, RANK> shape;
  u64 first;

  INLINE bool has(u64 number) const { return first + number < shape.count; }
  INLINE Position<RANK> operator[](u64 number) const {
    if (shape.sizes[0].value == shape.count) return {first + number};
    return shape.unravel(first + number);
  }
};
