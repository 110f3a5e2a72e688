// A product of doubles on the tensor cores, which round each step as a fused multiply-add does.
//
// Each warp keeps HEIGHT × WIDTH totals in patches of 8 × 8. Of a patch, a lane holds row `lane /
// 4` in the two columns from `lane % 4 * 2`. Of 8 rows of a shelf, it reads that row at depth `lane
// % 4`.
#include "collectives.cuh"
#include "tiles.cuh"

using Pair = Array<double, 2>;
constexpr int DOUBLE_STEP = 4;

#ifdef __CUDA_ARCH__

using Factor = double;

template <bool IS_RIGHT, typename Shelf>
INLINE Factor load_factor(Shelf& shelf, u32 row, u32 k) {
  return *shelf.at(row + lane_id() / 4, k + lane_id() % 4);
}

// Two patches, one above the other. From sm_90 on, only the taller instruction runs at full rate.
INLINE void add_patches(Pair& upper, Pair& lower, Factor a_upper, Factor a_lower, Factor b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
      : "d"(a_upper), "d"(a_lower), "d"(b));
#else
  const auto add = [&](Pair& c, Factor a) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[0]), "+d"(c[1])
        : "d"(a), "d"(b));
  };
  add(upper, a_upper), add(lower, a_lower);
#endif
}

#else

// On the emulator a lane reads the row, or the two columns, that its own totals need.
struct Factor {
  double lines[2][DOUBLE_STEP];
};

template <bool IS_RIGHT, typename Shelf>
OUTLINE Factor load_factor(Shelf& shelf, u32 row, u32 k) {
  Factor factor = {};
  for (int line = 0; line <= IS_RIGHT; ++line) {
    const u32 own = IS_RIGHT ? lane_id() % 4 * 2 + line : lane_id() / 4;
    for (int d = 0; d < DOUBLE_STEP; ++d) factor.lines[line][d] = *shelf.at(row + own, k + d);
  }
  return factor;
}

__attribute__((no_sanitize("address", "alignment"))) inline void add_patches(
    Pair& upper, Pair& lower, const Factor& a_upper, const Factor& a_lower, const Factor& b) {
  for (int n = 0; n < 2 * DOUBLE_STEP; ++n) {
    const int e = n / DOUBLE_STEP, d = n % DOUBLE_STEP;
    upper.items[e] = __builtin_fma(a_upper.lines[0][d], b.lines[e][d], upper.items[e]);
    lower.items[e] = __builtin_fma(a_lower.lines[0][d], b.lines[e][d], lower.items[e]);
  }
}

#endif

template <int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, bool A_BY_DEPTH, bool B_BY_DEPTH>
struct DoubleCore {
  static constexpr int THREADS = ROWS / HEIGHT * (COLUMNS / WIDTH) * WARP, STEP = DOUBLE_STEP;
  static constexpr bool READS_AHEAD = false;
  // Half a warp reads 4 × 4 doubles at once, and a gap of 4 gives each its own banks.
  using A = Shelf<double, ROWS, DEPTH, A_BY_DEPTH, 4>;
  using B = Shelf<double, COLUMNS, DEPTH, B_BY_DEPTH, 4>;

  Pair totals[HEIGHT / 8][WIDTH / 8] = {};

  struct Factors {
    Array<Factor, HEIGHT / 8> rows;
    Array<Factor, WIDTH / 8> columns;
  };

  static INLINE Factors read(A& a, B& b, u32 k) {
    return {unrolled<HEIGHT / 8>([&](int i) { return load_factor<false>(a, top() + 8 * i, k); }),
            unrolled<WIDTH / 8>([&](int j) { return load_factor<true>(b, left() + 8 * j, k); })};
  }

  INLINE void add(const Factors& factors) {
#pragma unroll
    for (int n = 0; n < HEIGHT / 16 * (WIDTH / 8); ++n) {
      const int i = n / (WIDTH / 8) * 2, j = n % (WIDTH / 8);
      add_patches(totals[i][j], totals[i + 1][j], factors.rows[i], factors.rows[i + 1],
                  factors.columns[j]);
    }
  }

  template <typename Store>
  INLINE void finish(Store store) const {
#pragma unroll
    for (int n = 0; n < HEIGHT / 8 * (WIDTH / 8); ++n) {
      const int i = n / (WIDTH / 8), j = n % (WIDTH / 8);
      store(top() + 8 * i + lane_id() / 4, left() + 8 * j + lane_id() % 4 * 2, totals[i][j]);
    }
  }

 private:
  static INLINE u32 top() { return warp_id() / (COLUMNS / WIDTH) * HEIGHT; }
  static INLINE u32 left() { return warp_id() % (COLUMNS / WIDTH) * WIDTH; }
};

// BLOCKS of them are to fit in a multiprocessor's registers.
template <int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, int BLOCKS, typename Sizes,
          typename A, typename B, typename Ring, typename Sink>
__global__ void __launch_bounds__(ROWS / HEIGHT * (COLUMNS / WIDTH) * WARP, BLOCKS)
    product_by_dmma(Sizes sizes, A a, B b, Ring, Sink sink,
                    TileOrder<typename Sizes::Offset> order) {
  DoubleCore<ROWS, COLUMNS, DEPTH, HEIGHT, WIDTH, A::BY_DEPTH, B::BY_DEPTH> core;
  multiply_tile(core, sizes, a, b, sink, order);
}
