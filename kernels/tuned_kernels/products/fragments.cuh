// The warp-wide matrix instructions of sm_80 and later, for Half, BFloat16, and float as TF32.
//
// A `Fragment` is 16 rows of a shelf, 32 bytes deep. `multiply_add` adds the product of two to
// 16 × 16 totals. Of those a lane holds [j][2 * i + e], which lies in row `lane / 4 + 8 * i` and
// column `8 * j + lane % 4 * 2 + e`.
#pragma once

#include "collectives.cuh"

using Patch = Array<Array<float, 4>, 2>;

template <typename T>
constexpr int FRAGMENT_DEPTH = 32 / sizeof(T);

#ifdef __CUDA_ARCH__

// Its words are four quarters. A left one's go down before they go deeper, and a right one's do
// not.
using Fragment = Array<u32, 4>;

template <bool IS_RIGHT, typename Shelf>
INLINE Fragment load_fragment(Shelf& shelf, u32 row, u32 k) {
  const u32 lane = lane_id();
  const auto at = [&](u32 quarter, u32 line, u32 depth) {
    const u32 lower = IS_RIGHT ? quarter / 2 : quarter % 2,
              deeper = IS_RIGHT ? quarter % 2 : quarter / 2;
    return shelf.at(row + 8 * lower + line,
                    k + FRAGMENT_DEPTH<typename Shelf::T> / 2 * deeper + depth);
  };
  Fragment f;
  if constexpr (same_type<typename Shelf::T, float>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = *at(i, lane / 4, lane % 4);
#if __CUDA_ARCH__ >= \
    900  // It has one instruction for this rounding, and needs three for the other.
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(f[i]) : "f"(value));
#else
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(f[i]) : "f"(value));
#endif
    }
  } else if constexpr (Shelf::BY_DEPTH) {
    const u32 from = __cvta_generic_to_shared(at(lane / 8, lane % 8, 0));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(from)
                 : "memory");
  } else {
    const u32 from = __cvta_generic_to_shared(at(lane / 8, 0, lane % 8));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(from)
                 : "memory");
  }
  return f;
}

#define MMA(SHAPE, TYPE)                                           \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE      \
      ".f32 {%0, %1, %2, %3}, "                                    \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
      : "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * j]), "r"(b[2 * j + 1]))

template <typename T>
INLINE void multiply_add(Patch& c, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    if constexpr (same_type<T, Half>) MMA("m16n8k16", "f16");
    if constexpr (same_type<T, BFloat16>) MMA("m16n8k16", "bf16");
    if constexpr (same_type<T, float>) MMA("m16n8k8", "tf32");
  }
}

#undef MMA

#else

// On the emulator a lane reads the two rows, or four columns, that its own totals need.
struct Fragment {
  float lines[4][16];
};

template <bool IS_RIGHT, typename Shelf>
INLINE Fragment load_fragment(Shelf& shelf, u32 row, u32 k) {
  using T = typename Shelf::T;
  Fragment fragment;
  for (int line = 0; line < (IS_RIGHT ? 4 : 2); ++line) {
    const u32 own =
        IS_RIGHT ? line / 2 * 8 + lane_id() % 4 * 2 + line % 2 : lane_id() / 4 + line * 8;
    for (int d = 0; d < FRAGMENT_DEPTH<T>; ++d) {
      float value = convert<float>(*shelf.at(row + own, k + d));
      if (same_type<T, float> && value == value)
        value = bit_cast<float>(bit_cast<u32>(value) + 0x1000 & ~0x1fffu);
      fragment.lines[line][d] = value;
    }
  }
  return fragment;
}

template <typename T>
__attribute__((no_sanitize("address", "alignment"))) void multiply_add(Patch& c, const Fragment& a,
                                                                       const Fragment& b) {
  for (int n = 0; n < 8; ++n) {
    float total = 0;
    for (int d = 0; d < FRAGMENT_DEPTH<T>; ++d)
      total += a.lines[n / 2 % 2][d] * b.lines[n / 4 * 2 + n % 2][d];
    c.items[n / 4].items[n % 4] += total;
  }
}

#endif
