// The warp-wide matrix instructions of sm_80 and later, for a kernel that places each word itself.
//
// A quarter is 8 lines of 16 bytes, of which a lane holds word `lane % 4` of line `lane / 4`.
#pragma once

#include "collectives.cuh"

using Quarters = Array<u32, 4>;

#ifdef __CUDA_ARCH__

// Each eight lanes give the lines of one quarter, in shared memory. Halves can be TRANSPOSED.
template <bool TRANSPOSED>
INLINE Quarters load_quarters(const char* line) {
  Quarters q;
  const u32 from = __cvta_generic_to_shared(line);
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                 : "r"(from)
                 : "memory");
  }
  return q;
}

#define MMA(SHAPE, TYPE)                                                     \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3])   \
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns), "r"(deeper))

// Adds the product of 16 `rows`, whose quarters go down before they go deeper, and 8 `columns`.
// A lane's total [2 * i + e] lies in row `lane / 4 + 8 * i` and column `lane % 4 * 2 + e`.
template <typename T>
INLINE void multiply_add(Array<float, 4>& totals, const Quarters& rows, u32 columns, u32 deeper) {
  if constexpr (same_type<T, Half>) MMA("m16n8k16", "f16");
  if constexpr (same_type<T, BFloat16>) MMA("m16n8k16", "bf16");
  if constexpr (same_type<T, float>) MMA("m16n8k8", "tf32");
}

#undef MMA

#else

// What each lane of the warp has passed.
template <typename T>
INLINE const T* of_each_lane(T own) {
  __shared__ T passed[1024];
  __syncwarp();
  passed[threadIdx.x] = own;
  __syncwarp();
  return passed + warp_id() * WARP;
}

template <bool TRANSPOSED>
INLINE Quarters load_quarters(const char* line) {
  const auto* const lines = of_each_lane(reinterpret_cast<const u16*>(line));
  return bit_cast<Quarters>(unrolled<8>([&](int n) {
    const u32 row = lane_id() / 4, column = lane_id() % 4 * 2 + n % 2;
    return TRANSPOSED ? lines[n / 2 * 8 + column][row] : lines[n / 2 * 8 + row][column];
  }));
}

template <typename T>
__attribute__((noinline)) void multiply_add(Array<float, 4>& totals, const Quarters& rows,
                                            u32 columns, u32 deeper) {
  constexpr int N = 4 / sizeof(T);
  const auto* const lanes = of_each_lane(bit_cast<Array<Array<T, N>, 6> >(
      Array<u32, 6>{{rows[0], rows[1], rows[2], rows[3], columns, deeper}}));
  for (int n = 0; n < 4; ++n) {
    const auto* const row = lanes + lane_id() / 4 * 4;
    const auto* const column = lanes + (lane_id() % 4 * 2 + n % 2) * 4;
    for (int k = 0; k < 8 * N; ++k) {
      const int e = k % N, word = k / N % 4, half = k / N / 4;
      totals[n] += convert<float>(row[word].items[2 * half + n / 2].items[e]) *
                   convert<float>(column[word].items[4 + half].items[e]);
    }
  }
}

#endif

// What the tensor cores are given for an element. They would cut a float short.
template <typename T>
INLINE T for_tensor_cores(T element) {
  if constexpr (same_type<T, float>) {
    u32 bits = bit_cast<u32>(element);
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(element));
#else
    bits = element == element ? bits + 0x1000 & ~0x1fffu : 0x7fc00000;
#endif
    return bit_cast<float>(bits);
  } else {
    return element;
  }
}
