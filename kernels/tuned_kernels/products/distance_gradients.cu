// The gradient of a distance between points: out[i, c] = sum over j of grad[i, j] × the derivative
// at own[i, c] - other[j, c].
//
// It works on differences, as the distance does, so it is a product in all but its third operand. A
// thread keeps its own coordinates beside its totals, and the pairs pass through shared memory.
#include "sinks.cuh"

constexpr int THREADS = 128, ROWS = 64, PAIRS = 16, RUN = 4;

enum class Derivative { difference, sign, direction };

// Aligned, so that a thread's neighbouring reads become one.
template <typename T, int N>
struct alignas(16) Line : Array<T, N> {};

// A power of two near 1 / distance. A difference times it, and a gradient over what is left of the
// distance, both stay in range.
INLINE float rescaling(float distance) {
  const u32 exponent = bit_cast<u32>(distance) >> 23 & 255;
  return bit_cast<float>(254 - (exponent < 253 ? exponent : 253) << 23);
}
INLINE double rescaling(double distance) {
  const u64 exponent = bit_cast<u64>(distance) >> 52 & 2047;
  return bit_cast<double>(2046 - (exponent < 2045 ? exponent : 2045) << 52);
}

template <typename T, typename Matrices, typename Offset>
INLINE T element(const Matrices& of, Offset batch, Offset row, Offset column) {
  return convert<T>(of.resolve(of.data[of.batch(batch) + of.rows(row) + of.columns(column)]));
}

// The sizes m, n and k count the own points, their coordinates and the other points. `tiles` has
// the dimensions split, n, m and batch. BY_OTHER says that the pairs of one own point are
// neighbours.
template <typename T, Derivative DERIVATIVE, int LANES, bool BY_OTHER, typename Sizes,
          typename Grad, typename Distances, typename Own, typename Other, typename Sink,
          typename Offset = typename Sizes::Offset>
__global__ void __launch_bounds__(THREADS)
    total_derivatives(Sizes sizes, Grad grad, Distances distances, Own own, Other other, Sink sink,
                      Shape<Offset, 4> tiles, Offset split_depth) {
  constexpr int HEIGHT = ROWS * LANES / THREADS, COLUMNS = RUN * LANES;
  constexpr bool IS_SCALED = DERIVATIVE == Derivative::direction;
  // The margin keeps the lanes that write one own point's pairs in different banks.
  __shared__ Line<T, ROWS + 4> weights[PAIRS], scales[IS_SCALED ? PAIRS : 1];
  __shared__ Line<T, COLUMNS> others[PAIRS];
  const auto at = tiles.unravel(blockIdx.x);
  const Offset batch = at[3], top = at[2] * ROWS, left = at[1] * COLUMNS;
  const u32 down = threadIdx.x / LANES * HEIGHT, across = threadIdx.x % LANES * RUN;

  const auto points = unrolled<HEIGHT * RUN>([&](int i) {
    const Offset row = top + down + i / RUN, column = left + across + i % RUN;
    return row < sizes.m && column < sizes.n ? element<T>(own, batch, row, column) : T{};
  });
  auto totals = unrolled<HEIGHT>([](int) { return Array<T, RUN>{}; });
  const Offset begin = at[0] * split_depth;
  const Offset end = sizes.k - begin < split_depth ? sizes.k : begin + split_depth;
#pragma unroll 1
  for (Offset first = begin; first < end; first += PAIRS) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < PAIRS * ROWS; i += THREADS) {
      const u32 pair = BY_OTHER ? i % PAIRS : i / ROWS, row = BY_OTHER ? i / PAIRS : i % ROWS;
      const bool is_inside = top + row < sizes.m && first + pair < end;
      T weight = is_inside ? element<T>(grad, batch, top + row, first + pair) : T{};
      if constexpr (IS_SCALED) {
        const T distance = is_inside ? element<T>(distances, batch, top + row, first + pair) : T{};
        const T scale = scales[pair][row] = distance == 0 ? T{} : rescaling(distance);
        weight = distance == 0 ? T{} : weight / (distance * scale);
      }
      weights[pair][row] = weight;
    }
#pragma unroll 4
    for (u32 i = threadIdx.x; i < PAIRS * COLUMNS; i += THREADS) {
      const Offset pair = first + i / COLUMNS, column = left + i % COLUMNS;
      const bool is_inside = pair < end && column < sizes.n;
      others[i / COLUMNS][i % COLUMNS] = is_inside ? element<T>(other, batch, column, pair) : T{};
    }
    __syncthreads();
    const u32 pairs = end - first < PAIRS ? end - first : PAIRS;
#pragma unroll 2
    for (u32 pair = 0; pair < pairs; ++pair) {
#pragma unroll
      for (int i = 0; i < HEIGHT * RUN; ++i) {
        T term = points[i] - others[pair][across + i % RUN];
        if constexpr (IS_SCALED) term *= scales[pair][down + i / RUN];
        if constexpr (DERIVATIVE == Derivative::sign) term = T(term > 0) - T(term < 0);
        totals[i / RUN][i % RUN] += term * weights[pair][down + i / RUN];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < HEIGHT; ++i) {
    sink.store(sizes, Job<Offset>{batch, u32(at[0])}, Offset(top + down + i), left + across,
               totals[i]);
  }
}
