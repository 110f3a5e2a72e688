// A product on the tensor cores of sm_80 and later, for operands of any layout and alignment.
//
// Each warp keeps HEIGHT × WIDTH totals. A slice lies in shared memory as it does in global memory,
// and `ldmatrix` turns it if need be. Float8 is widened to Half on its way there, which is exact.
#include "fragments.cuh"
#include "tiles.cuh"

template <typename T, int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, bool A_BY_DEPTH,
          bool B_BY_DEPTH>
struct TensorCore {
  static constexpr int THREADS = ROWS / HEIGHT * (COLUMNS / WIDTH) * WARP, STEP = FRAGMENT_DEPTH<T>;
  static constexpr bool READS_AHEAD = false;
  using A = Shelf<T, ROWS, DEPTH, A_BY_DEPTH, A_BY_DEPTH ? 16 / sizeof(T) : 8>;
  using B = Shelf<T, COLUMNS, DEPTH, B_BY_DEPTH, B_BY_DEPTH ? 16 / sizeof(T) : 8>;

  Patch totals[HEIGHT / 16][WIDTH / 16] = {};

  struct Factors {
    Array<Fragment, HEIGHT / 16> rows;
    Array<Fragment, WIDTH / 16> columns;
  };

  static INLINE Factors read(A& a, B& b, u32 k) {
    return {
        unrolled<HEIGHT / 16>([&](int i) { return load_fragment<false>(a, top() + 16 * i, k); }),
        unrolled<WIDTH / 16>([&](int j) { return load_fragment<true>(b, left() + 16 * j, k); })};
  }

  INLINE void add(const Factors& factors) {
#pragma unroll
    for (int n = 0; n < HEIGHT / 16 * (WIDTH / 16); ++n) {
      const int i = n / (WIDTH / 16), j = n % (WIDTH / 16);
      multiply_add<T>(totals[i][j], factors.rows[i], factors.columns[j]);
    }
  }

  template <typename Store>
  INLINE void finish(Store store) const {
#pragma unroll
    for (int i = 0; i < HEIGHT / 8; ++i) {
#pragma unroll
      for (int j = 0; j < WIDTH / 8; ++j) {
        const auto& four = totals[i / 2][j / 2][j % 2];
        const Array<float, 2> pair = {{four[i % 2 * 2], four[i % 2 * 2 + 1]}};
        store(top() + 8 * i + lane_id() / 4, left() + 8 * j + lane_id() % 4 * 2, pair);
      }
    }
  }

 private:
  static INLINE u32 top() { return warp_id() / (COLUMNS / WIDTH) * HEIGHT; }
  static INLINE u32 left() { return warp_id() % (COLUMNS / WIDTH) * WIDTH; }
};

// BLOCKS of them are to fit in a multiprocessor's registers.
template <typename T, int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, int BLOCKS,
          typename Sizes, typename A, typename B, typename Ring, typename Sink>
__global__ void __launch_bounds__(ROWS / HEIGHT * (COLUMNS / WIDTH) * WARP, BLOCKS)
    product_by_mma(Sizes sizes, A a, B b, Ring, Sink sink,
                   TileOrder<typename Sizes::Offset> order) {
  TensorCore<T, ROWS, COLUMNS, DEPTH, HEIGHT, WIDTH, A::BY_DEPTH, B::BY_DEPTH> core;
  multiply_tile(core, sizes, a, b, sink, order);
}
