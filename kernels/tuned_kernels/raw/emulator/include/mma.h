// Warp matrix functions, for half, bfloat16, TF32, 8-bit integers and double.
#pragma once

#include "cuda_bf16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

namespace precision {
struct tf32;
}

template <typename Use, int M, int N, int K, typename T, typename Layout = void>
struct fragment {
  static constexpr bool IS_TF32 = std::is_same_v<T, precision::tf32>;
  static constexpr bool IS_ACCUMULATOR = std::is_same_v<Use, accumulator>;
  static constexpr int ROWS = std::is_same_v<Use, matrix_b> ? K : M;
  static constexpr int COLUMNS = std::is_same_v<Use, matrix_a> ? K : N;
  // An operand of halves has 16 elements in any shape. Those past the distinct ones repeat them.
  static constexpr int DISTINCT = ROWS * COLUMNS / 32;
  static constexpr int num_elements = !IS_ACCUMULATOR && std::is_same_v<T, half> ? 16 : DISTINCT;
  static constexpr int num_storage_elements = num_elements;
  using element_type = T;
  using storage_element_type = std::conditional_t<IS_TF32, float, T>;

  storage_element_type x[num_elements];

  // Where a lane's element lies in the matrix, counted by rows. CUDA does not specify this, but
  // kernels that count on it mean the 16 x 16 fragments of sm_80 and later, as mma.m16n8k16 has
  // them.
  static int place(int lane, int n) {
    if (M != 16 || !(IS_ACCUMULATOR || sizeof x[0] == 2)) return lane * DISTINCT + n;
    const int group = lane / 4, pair = lane % 4 * 2 + n % 2;
    if (std::is_same_v<Use, matrix_b>) return (pair + n / 2 % 2 * 8) * 16 + group + n / 4 * 8;
    return (group + n / 2 % 2 * 8) * 16 + pair + n / 4 * 8;
  }

  // Calls `visit(element, offset in memory)` for each of this lane's elements.
  template <typename Visit>
  void each(const void* memory, unsigned stride, bool by_rows, Visit visit) {
    emulator_require_alignment(memory, 16);
    if (stride * sizeof x[0] % 16) {
      emulator_fail("gives wmma a leading dimension that is not a multiple of 16 bytes");
    }
    __syncwarp();
    for (int n = 0; n < DISTINCT; ++n) {
      const long at = place(emulator::lane(), n), row = at / COLUMNS, column = at % COLUMNS;
      visit(x[n], by_rows ? row * stride + column : column * stride + row);
    }
    for (int n = DISTINCT; n < num_elements; ++n) x[n] = x[n - DISTINCT];
    __syncwarp();
  }

  // The whole matrix, from every lane of the warp.
  void gather(double (&matrix)[ROWS * COLUMNS]) const {
    const emulator::Gathered<fragment> all(emulator::Collective::matrix, ~0u, *this);
    if (all.members != ~0u) emulator_fail("calls mma_sync without all 32 lanes of its warp");
    for (int lane = 0; lane < 32; ++lane) {
      for (int n = 0; n < DISTINCT; ++n) matrix[place(lane, n)] = read(all.values[lane].x[n]);
    }
  }

  static double read(storage_element_type element) {
    if constexpr (IS_TF32) return __uint_as_float(__float_as_uint(element) & ~0x1fff);
    return element;
  }
};

inline float __float_to_tf32(float x) {
  return isfinite(x) ? __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fff) : x;
}

template <typename Fragment>
void fill_fragment(Fragment& matrix, const typename Fragment::storage_element_type& value) {
  for (auto& element : matrix.x) element = value;
}

template <typename Fragment>
void load_matrix_sync(Fragment& matrix, const typename Fragment::storage_element_type* memory,
                      unsigned stride, layout_t layout) {
  matrix.each(memory, stride, layout == mem_row_major,
              [&](auto& element, long offset) { element = memory[offset]; });
}

template <typename Use, int M, int N, int K, typename T, typename Layout, typename Stored>
void load_matrix_sync(fragment<Use, M, N, K, T, Layout>& matrix, const Stored* memory,
                      unsigned stride) {
  const layout_t layout = std::is_same_v<Layout, row_major> ? mem_row_major : mem_col_major;
  load_matrix_sync(matrix, memory, stride, layout);
}

template <typename Fragment>
void store_matrix_sync(typename Fragment::storage_element_type* memory, Fragment matrix,
                       unsigned stride, layout_t layout) {
  matrix.each(memory, stride, layout == mem_row_major,
              [&](auto element, long offset) { memory[offset] = element; });
}

template <typename D, typename A, typename B, typename C>
void mma_sync(D& d, const A& a, const B& b, const C& c, bool saturates = false) {
  using Result = typename D::element_type;
  double left[A::ROWS * A::COLUMNS], right[B::ROWS * B::COLUMNS];
  a.gather(left);
  b.gather(right);
  for (int n = 0; n < D::num_elements; ++n) {
    const int at = D::place(emulator::lane(), n), row = at / D::COLUMNS, column = at % D::COLUMNS;
    double sum = C::read(c.x[n]);
    for (int k = 0; k < A::COLUMNS; ++k)
      sum += left[row * A::COLUMNS + k] * right[k * B::COLUMNS + column];
    if constexpr (std::is_integral_v<Result>) {
      d.x[n] = saturates ? __double2int_rn(sum) : int(long(sum));
    } else {
      if (saturates) emulator_refuse("asks mma_sync to saturate floats");
      d.x[n] = sum;
    }
  }
}

}  // namespace nvcuda::wmma
