// Products of tiles in shared memory on the tensor cores, for Half, BFloat16, and float as TF32.
//
// A `Fragment` is 16 rows of a shelf, 32 bytes deep. `multiply_add` adds the product of two to
// 16 × 16 totals. Of those a lane holds [j][2 * i + e], which lies in row `lane / 4 + 8 * i` and
// column `8 * j + lane % 4 * 2 + e`.
#pragma once

#include "quarters.cuh"

using Patch = Array<Array<float, 4>, 2>;

template <typename T>
constexpr int FRAGMENT_DEPTH = 32 / sizeof(T);

#ifdef __CUDA_ARCH__

// A left one's quarters go down before they go deeper, and a right one's do not.
using Fragment = Quarters;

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
      // sm_90 has one instruction for the first rounding, and needs three for the second.
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(f[i]) : "f"(value));
#else
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(f[i]) : "f"(value));
#endif
    }
  } else {
    const u32 line = Shelf::BY_DEPTH ? lane % 8 : 0, depth = Shelf::BY_DEPTH ? 0 : lane % 8;
    f = load_quarters<!Shelf::BY_DEPTH>(reinterpret_cast<const char*>(at(lane / 8, line, depth)));
  }
  return f;
}

template <typename T>
INLINE void multiply_add(Patch& c, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int j = 0; j < 2; ++j) multiply_add<T>(c[j], a, b[2 * j], b[2 * j + 1]);
}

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
    for (int d = 0; d < FRAGMENT_DEPTH<T>; ++d)
      fragment.lines[line][d] = convert<float>(for_tensor_cores(*shelf.at(row + own, k + d)));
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
