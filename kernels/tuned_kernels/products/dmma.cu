// A product of doubles, or of complex numbers, on the tensor cores for doubles. Those round each
// step as a fused multiply-add does.
//
// Each warp keeps HEIGHT × WIDTH totals in patches of 8 × 8. Of a patch, a lane holds row
// `lane / 4` in the two columns from `lane % 4 * 2`. Of 8 rows of a shelf, it reads that row at
// every fourth depth from `lane % 4`. Slices are copied STAGES - 1 ahead, through no register.
#include "collectives.cuh"
#include "tiles.cuh"

using Pair = Array<double, 2>;
constexpr int DOUBLE_STEP = 8;

#ifdef __CUDA_ARCH__

constexpr int FACTORS = 2;
using Factor = Array<double, FACTORS>;

template <bool IS_RIGHT, typename Shelf>
INLINE auto load_factor(Shelf& shelf, u32 row, u32 k) {
  return unrolled<FACTORS>([&](int i) {
    return load_pack<1>(shelf.at(row + lane_id() / 4, k + 4 * i + lane_id() % 4))[0];
  });
}

// Two patches, one above the other. From sm_90 on, only the taller instruction runs at full rate.
INLINE void add_patches(Pair& upper, Pair& lower, Factor a_upper, Factor a_lower, Factor b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
      : "d"(a_upper[0]), "d"(a_lower[0]), "d"(a_upper[1]), "d"(a_lower[1]), "d"(b[0]), "d"(b[1]));
#else
  const auto add = [&](Pair& c, Factor a, int i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[0]), "+d"(c[1])
        : "d"(a[i]), "d"(b[i]));
  };
  add(upper, a_upper, 0), add(lower, a_lower, 0), add(upper, a_upper, 1), add(lower, a_lower, 1);
#endif
}

template <int BYTES>
INLINE void copy_word(bool is_wanted, Word<BYTES>* to, const Word<BYTES>* from) {
  const u32 shared = __cvta_generic_to_shared(to), size = is_wanted ? BYTES : 0;
  const u64 global = __cvta_generic_to_global(from);
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared), "l"(global),
                 "r"(size)
                 : "memory");
  }
}

INLINE void end_slice() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void await_slices() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#else

// On the emulator a lane reads the row, or the two columns, that its own totals need.
constexpr int FACTORS = 2 * DOUBLE_STEP;
using Factor = Array<double, FACTORS>;

template <bool IS_RIGHT, typename Shelf>
OUTLINE auto load_factor(Shelf& shelf, u32 row, u32 k) {
  Array<typename Shelf::T, FACTORS> factor = {};
  for (int line = 0; line <= IS_RIGHT; ++line) {
    const u32 own = IS_RIGHT ? lane_id() % 4 * 2 + line : lane_id() / 4;
    for (int d = 0; d < DOUBLE_STEP; ++d)
      factor[line * DOUBLE_STEP + d] = *shelf.at(row + own, k + d);
  }
  return factor;
}

__attribute__((no_sanitize("address", "alignment"))) inline void add_patches(
    Pair& upper, Pair& lower, const Factor& a_upper, const Factor& a_lower, const Factor& b) {
  for (int n = 0; n < 2 * DOUBLE_STEP; ++n) {
    const int e = n / DOUBLE_STEP, d = n % DOUBLE_STEP;
    upper.items[e] = __builtin_fma(a_upper.items[d], b.items[n], upper.items[e]);
    lower.items[e] = __builtin_fma(a_lower.items[d], b.items[n], lower.items[e]);
  }
}

template <int BYTES>
OUTLINE void copy_word(bool is_wanted, Word<BYTES>* to, const Word<BYTES>* from) {
  *to = is_wanted ? *from : Word<BYTES>{};
}

INLINE void end_slice() {}

template <int PENDING>
INLINE void await_slices() {}

#endif

template <typename T, int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, bool A_BY_DEPTH,
          bool B_BY_DEPTH>
struct DoubleCore {
  static constexpr int THREADS = ROWS / HEIGHT * (COLUMNS / WIDTH) * WARP;
  static constexpr bool IS_COMPLEX = !same_type<T, double>;
  // Lanes read 128 bytes at once, from 4 depths, and these gaps give each its own banks.
  using A = Shelf<T, ROWS, DEPTH, A_BY_DEPTH, A_BY_DEPTH ? 4 : 32 / sizeof(T)>;
  using B = Shelf<T, COLUMNS, DEPTH, B_BY_DEPTH, B_BY_DEPTH ? 4 : 32 / sizeof(T)>;

  Pair totals[1 + IS_COMPLEX][HEIGHT / 8][WIDTH / 8] = {};

  struct Factors {
    Array<Array<T, FACTORS>, HEIGHT / 8> rows;
    Array<Array<T, FACTORS>, WIDTH / 8> columns;
  };

  static INLINE Factors read(A& a, B& b, u32 k) {
    return {unrolled<HEIGHT / 8>([&](int i) { return load_factor<false>(a, top() + 8 * i, k); }),
            unrolled<WIDTH / 8>([&](int j) { return load_factor<true>(b, left() + 8 * j, k); })};
  }

  INLINE void add(const Factors& factors) {
    if constexpr (IS_COMPLEX) {
      const auto real = [](T x) -> double { return x.re; };
      const auto imaginary = [](T x) -> double { return x.im; };
      add(totals[0], factors, real, real);
      add(totals[1], factors, real, imaginary);
      add(totals[0], factors, [](T x) { return -double(x.im); }, imaginary);
      add(totals[1], factors, imaginary, real);
    } else {
      const auto itself = [](double x) { return x; };
      add(totals[0], factors, itself, itself);
    }
  }

  template <typename Store>
  INLINE void finish(Store store) const {
#pragma unroll
    for (int n = 0; n < HEIGHT / 8 * (WIDTH / 8); ++n) {
      const int i = n / (WIDTH / 8), j = n % (WIDTH / 8);
      store(top() + 8 * i + lane_id() / 4, left() + 8 * j + lane_id() % 4 * 2,
            unrolled<2>([&](int e) {
              if constexpr (IS_COMPLEX) {
                return convert<T>(Complex<double>{totals[0][i][j][e], totals[1][i][j][e]});
              } else {
                return totals[0][i][j][e];
              }
            }));
    }
  }

 private:
  // The real product of one part of the rows with one of the columns.
  template <typename OfRow, typename OfColumn>
  static INLINE void add(Pair (&to)[HEIGHT / 8][WIDTH / 8], const Factors& factors, OfRow of_row,
                         OfColumn of_column) {
    const auto part = [](const auto& whole, auto of) {
      return unrolled<FACTORS>([&](int i) { return of(whole[i]); });
    };
#pragma unroll
    for (int n = 0; n < HEIGHT / 16 * (WIDTH / 8); ++n) {
      const int i = n / (WIDTH / 8) * 2, j = n % (WIDTH / 8);
      add_patches(to[i][j], to[i + 1][j], part(factors.rows[i], of_row),
                  part(factors.rows[i + 1], of_row), part(factors.columns[j], of_column));
    }
  }

  static INLINE u32 top() { return warp_id() / (COLUMNS / WIDTH) * HEIGHT; }
  static INLINE u32 left() { return warp_id() % (COLUMNS / WIDTH) * WIDTH; }
};

// BLOCKS of them are to fit in a multiprocessor's registers.
template <int ROWS, int COLUMNS, int DEPTH, int HEIGHT, int WIDTH, int STAGES, int BLOCKS,
          typename Sizes, typename A, typename B, typename Ring, typename Sink>
__global__ void __launch_bounds__(ROWS / HEIGHT * (COLUMNS / WIDTH) * WARP, BLOCKS)
    product_by_dmma(Sizes sizes, A a, B b, Ring, Sink sink,
                    TileOrder<typename Sizes::Offset> order) {
  using Core = DoubleCore<typename A::Element, ROWS, COLUMNS, DEPTH, HEIGHT, WIDTH, A::BY_DEPTH,
                          B::BY_DEPTH>;
  struct Stage {
    typename Core::A a;
    typename Core::B b;
  };
  Stage* const stages = dynamic_shared<Stage>();
  const auto tile = order.template tile<ROWS, COLUMNS>(blockIdx.x, sizes.k);
  const Loader<Core::THREADS, typename Core::A, A> from_a(a, tile.job.batch, tile.row, sizes.m);
  const Loader<Core::THREADS, typename Core::B, B> from_b(b, tile.job.batch, tile.column, sizes.n);
  const auto copy = [&](u32 stage, auto first) {
    const auto by_word = [](auto... given) { copy_word(given...); };
    if (first < tile.end) {
      from_a.copy(stages[stage].a, first, tile.end, by_word);
      from_b.copy(stages[stage].b, first, tile.end, by_word);
    }
    end_slice();
  };

  Core core;
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) copy(stage, tile.begin + stage * DEPTH);
  await_slices<STAGES - 2>();
  __syncthreads();
  u32 stage = 0, spare = STAGES - 1;
  auto factors = Core::read(stages[0].a, stages[0].b, 0);
  // Factors are read a step ahead, across the barrier too. What is read past the end is not used.
#pragma unroll 1
  for (auto k = tile.begin; k < tile.end; k += DEPTH) {
    copy(spare, k + (STAGES - 1) * DEPTH);
#pragma unroll
    for (int ahead = DOUBLE_STEP; ahead <= DEPTH; ahead += DOUBLE_STEP) {
      if (ahead == DEPTH) {
        await_slices<STAGES - 2>();
        __syncthreads();
        spare = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
      }
      const auto next = Core::read(stages[stage].a, stages[stage].b, ahead % DEPTH);
      core.add(factors);
      factors = next;
    }
  }
  core.finish([&](u32 row, u32 column, const auto& totals) {
    sink.store(sizes, tile.job, tile.row + row, tile.column + column, totals);
  });
}
