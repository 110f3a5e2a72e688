// A strip of WIDTH whole columns in one block's registers, so that a pivot or a reflector is found
// without asking another block. A strip takes in the panels of all earlier strips, and then makes
// its own.
#pragma once

#include "relay.cuh"

constexpr int MOST_THREADS = 512, MOST_WARPS = MOST_THREADS / WARP;

INLINE i32 warp_largest(i32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL_LANES, value);
#else
  return warp_reduce<Largest>(value);
#endif
}

INLINE i64 warp_largest(i64 value) {
  constexpr u32 SIGN = 1u << 31;
  const i32 high = warp_largest(i32(value >> 32));
  const u32 low = warp_largest(i32(value >> 32 == high ? u32(value) ^ SIGN : SIGN)) ^ SIGN;
  return u64(high) << 32 | low;
}

INLINE i32 warp_least(i32 value) { return ~warp_largest(~value); }

// A warp holds a band of neighbouring rows. A panel lies in memory as the threads hold it, band by
// band, so that a thread finds its packs at fixed distances.
template <typename T, int WIDTH>
struct Strip {
  static constexpr int HEIGHT = 256 / sizeof(T) / WIDTH, PACK = 16 / sizeof(T);
  static constexpr int BAND = HEIGHT * WARP;
  using Row = Run<T, WIDTH>;
  using Column = Array<T, HEIGHT>;
  using Pack = Run<T, PACK>;

  Row rows[HEIGHT];

  // The number in the matrix of one of this thread's rows.
  static INLINE int row(int r) { return warp_id() * BAND + r * WARP + lane_id(); }

  // Where that row's first element lies in a panel. Its others follow, a BAND apart.
  static INLINE int slot(int r) {
    return warp_id() * (BAND * WIDTH) + lane_id() * PACK + (r / PACK * PACK * WARP + r % PACK);
  }

  // The identity's columns from `left` on.
  INLINE void make_identity(int left) {
#pragma unroll
    for (int e = 0; e < HEIGHT * WIDTH; ++e) {
      rows[e / WIDTH][e % WIDTH] = row(e / WIDTH) == left + e % WIDTH;
    }
  }

  INLINE void load(const Matrix<T>& a) {
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) {
      const T* element = &a(smaller(row(r), a.rows - 1));
      const int columns = row(r) < a.rows ? a.columns : 0;
#pragma unroll
      for (int j = 0; j < WIDTH; ++j, element += a.across) rows[r][j] = j < columns ? *element : 0;
    }
  }

  static INLINE Column read(const T* panel, int k) {
    const T* own = panel + slot(0) + k * BAND;
    const auto packs = unrolled<HEIGHT / PACK>(
        [&](int n) { return reinterpret_cast<const Pack*>(own)[n * WARP]; });
    return unrolled<HEIGHT>([&](int r) { return packs[r / PACK][r % PACK]; });
  }

  static INLINE void write(T* panel, int k, const Column& values) {
    Pack* own = reinterpret_cast<Pack*>(panel + slot(0) + k * BAND);
#pragma unroll
    for (int n = 0; n < HEIGHT / PACK; ++n) {
      own[n * WARP] = {unrolled<PACK>([&](int e) { return values[n * PACK + e]; })};
    }
  }

  static INLINE T* fetched() { return dynamic_shared<T>(); }

  static INLINE void fetch(const T* panel) {
    Pack* to = reinterpret_cast<Pack*>(fetched() + slot(0));
    const Pack* from = reinterpret_cast<const Pack*>(panel + slot(0));
#pragma unroll
    for (int n = 0; n < WIDTH * HEIGHT / PACK; ++n) stage(to + n * WARP, from + n * WARP);
  }

  // Takes away the product of the fetched panel and `weights`.
  INLINE void subtract(const Row* weights) {
#pragma unroll 2
    for (int k = 0; k < WIDTH; ++k) {
      const Column column = read(fetched(), k);
      const Row weight = weights[k];
#pragma unroll
      for (int e = 0; e < HEIGHT * WIDTH; ++e) {
        rows[e / WIDTH][e % WIDTH] -= column[e / WIDTH] * weight[e % WIDTH];
      }
    }
  }

  // Takes away one outer product, and turns the columns so that the next is the first and `column`
  // the last. A loop over columns then names fixed registers without being unrolled.
  INLINE void advance(const Column& column, const Row weight) {
#pragma unroll
    for (int r = 0; r < HEIGHT; ++r) {
#pragma unroll
      for (int j = 1; j < WIDTH; ++j) rows[r][j - 1] = rows[r][j] - column[r] * weight[j];
      rows[r][WIDTH - 1] = column[r];
    }
  }
};
