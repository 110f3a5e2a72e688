// Small real matrices in registers. A group of N lanes takes a matrix of up to N × N, and each lane
// holds a row or a column, padded with zeros. A warp has 32 / N matrices, and no barrier is needed.
#pragma once

#include "collectives.cuh"
#include "matrix.cuh"
#include "packs.cuh"
#include "shared.cuh"

constexpr int MOST_THREADS = 256;

// Aligned, so that it moves to and from shared memory 16 bytes at a time.
template <typename T, int N>
struct alignas(16) Line : Array<T, N> {};

// The largest magnitude, or NaN if there is one.
template <typename T, int N>
INLINE T largest_in(const Line<T, N>& line) {
  T largest = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) largest = M::maximum(largest, M::fabs(line[j]));
  return largest;
}

template <int N, int RANK>
struct Group {
  int lane;
  bool is_live;  // A group past the batch's end repeats the first matrix, and writes nothing.
  Position<RANK> at;

  INLINE explicit Group(const Span<RANK>& span) : lane(threadIdx.x % N) {
    const u64 number = u64(blockIdx.x) * (blockDim.x / N) + threadIdx.x / N;
    is_live = span.has(number);
    at = span[is_live ? number : 0];
  }

  template <typename T>
  INLINE T from_lane(T value, int source) const {
    return shuffle(value, lane_id() - lane + source);
  }

  INLINE bool any(bool vote) const {
    return __ballot_sync(ALL_LANES, vote) >> (lane_id() - lane) & ALL_LANES >> (WARP - N);
  }

  // The group's own `count` lines of shared memory. A gap keeps the groups in different banks.
  template <typename T>
  INLINE Line<T, N>* lines(int count) const {
    char* own = dynamic_shared<char>() + threadIdx.x / N * (count * sizeof(Line<T, N>) + 16);
    return reinterpret_cast<Line<T, N>*>(own);
  }

  template <typename T>
  INLINE Line<T, N> load_row(const Matrix<T>& matrix, int i) const {
    constexpr int PACK = 16 / sizeof(T);
    Line<T, N> row = {};
    if (i >= matrix.rows) return row;
    const T* first = &matrix(i);
    if (is_packed(matrix, first)) {
#pragma unroll
      for (int j = 0; j < N; j += PACK) {
        if (j >= matrix.columns) break;
        const auto pack = load_pack<PACK>(first + j);
#pragma unroll
        for (int e = 0; e < PACK; ++e) row[j + e] = pack[e];
      }
    } else {
      const T sign = matrix.resolve(1);
#pragma unroll
      for (int j = 0; j < N; ++j, first += matrix.across) {
        if (j < matrix.columns) row[j] = *first * sign;
      }
    }
    return row;
  }

  // The lane's row of the symmetric matrix that a lower triangle stands for.
  template <typename T>
  INLINE Line<T, N> load_symmetric(const Matrix<T>& matrix) const {
    auto row = load_row(matrix, lane);
    const auto column = load_row(matrix.transposed(), lane);
#pragma unroll
    for (int j = 0; j < N; ++j) row[j] = j > lane ? column[j] : row[j];
    return row;
  }

  template <typename T>
  struct Normalised {
    bool is_valid;
    T scale;
  };

  // Scales the matrix so that its largest element is near 1. One that is not finite becomes zero.
  template <typename T>
  INLINE Normalised<T> normalise(Line<T, N>& line) const {
    const T largest = warp_reduce<Largest, N>(largest_in(line));
    const Normalised<T> found = {is_finite(largest), unit_scale(largest)};
#pragma unroll
    for (int j = 0; j < N; ++j) line[j] = found.is_valid ? line[j] * found.scale : 0;
    return found;
  }

  // Among the keys of the first n lanes, from the least up, with ties in the order of their lanes.
  template <typename T>
  INLINE int place_in_order(T key, int n) const {
    int place = 0;
    for (int j = 0; j < n; ++j) {
      const T other = from_lane(key, j);
      place += other < key || (other == key && j < lane);
    }
    return place;
  }

  template <typename T>
  INLINE void store_row(const Matrix<T>& matrix, int i, const Line<T, N>& row) const {
    constexpr int PACK = 16 / sizeof(T);
    if (!is_live || i >= matrix.rows) return;
    T* first = &matrix(i);
    if (is_packed(matrix, first)) {
#pragma unroll
      for (int j = 0; j < N; j += PACK) {
        if (j >= matrix.columns) break;
        store_pack(first + j, unrolled<PACK>([&](int e) { return row[j + e]; }));
      }
    } else {
      const T sign = matrix.resolve(1);
#pragma unroll
      for (int j = 0; j < N; ++j, first += matrix.across) {
        if (j < matrix.columns) *first = row[j] * sign;
      }
    }
  }

 private:
  template <typename T>
  static INLINE bool is_packed(const Matrix<T>& matrix, const T* row) {
    const bool is_aligned = (reinterpret_cast<u64>(row) | matrix.columns * sizeof(T)) % 16 == 0;
    return is_aligned && matrix.across == 1 && !matrix.is_negated;
  }
};

// A GPU's division takes a slow path for a zero numerator, and padding and triangles hold many.
template <typename T>
INLINE T quotient(T numerator, T divisor) {
  const bool is_zero = numerator == 0;
  const T found = (is_zero ? divisor : numerator) / divisor;
  return is_zero ? found * 0 : found;
}

// Solves for one right-hand side in a lane's registers. All lanes read a row at once, which shared
// memory broadcasts.
template <typename T, int N>
INLINE void substitute_down(const Line<T, N>* lower, int n, bool is_unit, Line<T, N>& x) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i >= n) break;
    const Line<T, N> row = lower[i];
#pragma unroll
    for (int j = 0; j < i; ++j) x[i] -= row[j] * x[j];
    if (!is_unit) x[i] = quotient(x[i], row[i]);
  }
}

template <typename T, int N>
INLINE void substitute_up(const Line<T, N>* upper, int n, Line<T, N>& x) {
#pragma unroll
  for (int i = N - 1; i >= 0; --i) {
    if (i >= n) continue;
    const Line<T, N> row = upper[i];
#pragma unroll
    for (int j = N - 1; j > i; --j) x[i] -= row[j] * x[j];
    x[i] = quotient(x[i], row[i]);
  }
}
