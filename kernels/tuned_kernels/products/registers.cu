// A product over any ring and dtype, without tensor cores.
//
// A thread keeps HEIGHT × WIDTH totals, so each value that it reads from shared memory serves many
// terms. Its rows and columns come in runs of 16 bytes, with those of its neighbours between them,
// so that a warp's reads meet no bank twice.
#include "tiles.cuh"

template <typename Ring, typename State, typename Value>
INLINE void add_term(const Ring& ring, State& total, Value a, Value b) {
  total = Ring::combine(total, ring.term(a, b));
}

// Four fused steps, where a product and then a sum would take six.
template <typename T>
INLINE void add_term(const Semiring<Sum, Product, Complex<T>>&, Complex<T>& total, Complex<T> a,
                     Complex<T> b) {
  total.re += a.re * b.re;
  total.im += a.re * b.im;
  total.im += a.im * b.re;
  total.re -= a.im * b.im;
}

template <int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, typename Ring>
struct RegisterCore {
  using Value = typename Ring::Value;
  static constexpr int THREADS = ROWS / HEIGHT * (COLUMNS / WIDTH), RUN = 16 / sizeof(Value),
                       STEP = 1;
  static constexpr bool READS_AHEAD = true;
  using A = Shelf<Value, ROWS, DEPTH, false, RUN>;
  using B = Shelf<Value, COLUMNS, DEPTH, false, RUN>;

  const Ring& ring;
  typename Ring::State totals[HEIGHT][WIDTH];

  INLINE explicit RegisterCore(const Ring& ring) : ring(ring) {
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH; ++i) totals[i / WIDTH][i % WIDTH] = no_terms<Ring>();
  }

  struct Factors {
    Array<Array<Value, RUN>, HEIGHT / RUN> left;
    Array<Array<Value, RUN>, WIDTH / RUN> right;
  };

  static INLINE Factors read(A& a, B& b, u32 k) {
    return {
        unrolled<HEIGHT / RUN>([&](int i) { return load_pack<RUN>(a.at(row_at(i * RUN), k)); }),
        unrolled<WIDTH / RUN>([&](int j) { return load_pack<RUN>(b.at(column_at(j * RUN), k)); })};
  }

  // Each term shares a factor with the last. An instruction has time to fetch only two registers,
  // and those from different banks.
  INLINE void add(const Factors& factors) {
#pragma unroll
    for (int n = 0; n < HEIGHT * WIDTH; ++n) {
      const int j = n / HEIGHT, i = j % 2 ? HEIGHT - 1 - n % HEIGHT : n % HEIGHT;
      add_term(ring, totals[i][j], factors.left[i / RUN][i % RUN], factors.right[j / RUN][j % RUN]);
    }
  }

  // Combining with nothing frees the totals from the registers, and so the banks, that a wide store
  // needs them in.
  template <typename Store>
  INLINE void finish(Store store) const {
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) {
#pragma unroll
      for (int j = 0; j < WIDTH; j += RUN) {
        store(row_at(i), column_at(j), unrolled<RUN>([&](int e) {
                return Ring::combine(totals[i][j + e], no_terms<Ring>());
              }));
      }
    }
  }

 private:
  // A warp is 4 threads high and 8 wide.
  static constexpr int WARPS_ACROSS = COLUMNS / WIDTH / 8;

  static INLINE u32 row_at(int i) {
    return warp_id() / WARPS_ACROSS * 4 * HEIGHT + (i / RUN * 4 + lane_id() / 8) * RUN + i % RUN;
  }
  static INLINE u32 column_at(int j) {
    return warp_id() % WARPS_ACROSS * 8 * WIDTH + (j / RUN * 8 + lane_id() % 8) * RUN + j % RUN;
  }
};

// BLOCKS of them are to fit in a multiprocessor's registers.
template <int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, int BLOCKS, typename Sizes,
          typename A, typename B, typename Ring, typename Sink>
__global__ void __launch_bounds__(ROWS / HEIGHT * (COLUMNS / WIDTH), BLOCKS)
    product_in_registers(Sizes sizes, A a, B b, Ring ring, Sink sink,
                         TileOrder<typename Sizes::Offset> order) {
  RegisterCore<ROWS, COLUMNS, DEPTH, HEIGHT, WIDTH, Ring> core(ring);
  multiply_tile(core, sizes, a, b, sink, order);
}
