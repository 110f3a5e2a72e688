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

// The quotient of two such numbers is in range, and so needs no rescaling.
template <typename T>
INLINE bool is_moderate(T x) {
  return x == 0 | Math<>::fabs(x) > T(1e-18) & Math<>::fabs(x) < T(1e18);
}

// Within an ulp, and without a division's care for the ends of the range.
template <typename T>
INLINE T moderate_quotient(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (same_type<T, float>) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    const float rough = a * inverse;
    return fmaf(fmaf(-rough, b, a), inverse, rough);
  }
#endif
  return a / b;
}

// Zero unless it `is_inside`.
template <typename T, typename Matrices, typename Offset>
INLINE T element(const Matrices& of, Offset batch, Offset row, Offset column, bool is_inside) {
  const T* const from = of.data + (of.batch(batch) + of.rows(row) + of.columns(column));
  return of.resolve(bit_cast<T>(load_if<sizeof(T)>(is_inside, from)));
}

// The sizes m, n and k count the own points, their coordinates and the other points. `tiles` has
// the dimensions split, n, m and batch. BY_OTHER says that the pairs of one own point are
// neighbours.
template <typename T, Derivative DERIVATIVE, int LANES, bool BY_OTHER, typename Sizes,
          typename Grad, typename Distances, typename Own, typename Other, typename Sink,
          typename Offset = typename Sizes::Offset>
__global__ void __launch_bounds__(THREADS, 16 / sizeof(T))
    total_derivatives(Sizes sizes, Grad grad, Distances distances, Own own, Other other, Sink sink,
                      Shape<Offset, 4> tiles, Offset split_depth) {
  constexpr int HEIGHT = ROWS * LANES / THREADS, COLUMNS = RUN * LANES;
  constexpr bool IS_SCALED = DERIVATIVE == Derivative::direction;
  // The margin keeps the lanes that write one own point's pairs in different banks.
  __shared__ Line<T, ROWS + 4> weights[PAIRS], scales[IS_SCALED ? PAIRS : 1];
  __shared__ Line<T, COLUMNS> others[PAIRS];
  __shared__ Line<u32, THREADS / WARP> extremes;
  const auto at = tiles.unravel(blockIdx.x);
  const Offset batch = at[3], top = at[2] * ROWS, left = at[1] * COLUMNS;
  const u32 down = threadIdx.x / LANES * HEIGHT, across = threadIdx.x % LANES * RUN;

  const auto points = unrolled<HEIGHT * RUN>([&](int i) {
    const Offset row = top + down + i / RUN, column = left + across + i % RUN;
    return element<T>(own, batch, row, column, row < sizes.m & column < sizes.n);
  });
  auto totals = unrolled<HEIGHT>([](int) { return Array<T, RUN>{}; });
  const Offset begin = at[0] * split_depth;
  const Offset end = sizes.k - begin < split_depth ? sizes.k : begin + split_depth;

  // A thread's share of the next pairs is on its way while it adds the terms of the last.
  constexpr int WEIGHTS = PAIRS * ROWS / THREADS, OTHERS = PAIRS * COLUMNS / THREADS;
  const auto pair_of = [](int n) {
    return BY_OTHER ? threadIdx.x % PAIRS : threadIdx.x / ROWS + n * (THREADS / ROWS);
  };
  const auto row_of = [](int n) {
    return BY_OTHER ? threadIdx.x / PAIRS + n * (THREADS / PAIRS) : threadIdx.x % ROWS;
  };
  const auto other_of = [](int n) { return threadIdx.x / COLUMNS + n * (THREADS / COLUMNS); };
  T grads[WEIGHTS], lengths[WEIGHTS], coordinates[OTHERS];
  const auto fetch = [&](Offset first) {
#pragma unroll
    for (int n = 0; n < WEIGHTS; ++n) {
      const Offset row = top + row_of(n), pair = first + pair_of(n);
      const bool is_inside = row < sizes.m & pair < end;
      grads[n] = element<T>(grad, batch, row, pair, is_inside);
      if constexpr (IS_SCALED) lengths[n] = element<T>(distances, batch, row, pair, is_inside);
    }
#pragma unroll
    for (int n = 0; n < OTHERS; ++n) {
      const Offset pair = first + other_of(n), column = left + threadIdx.x % COLUMNS;
      coordinates[n] = element<T>(other, batch, column, pair, pair < end & column < sizes.n);
    }
  };
  const auto add_pair = [&](u32 pair, bool rescales) {
#pragma unroll
    for (int i = 0; i < HEIGHT * RUN; ++i) {
      T term = points[i] - others[pair][across + i % RUN];
      if (rescales) term *= scales[pair][down + i / RUN];
      if constexpr (DERIVATIVE == Derivative::sign) term = T(term > 0) - T(term < 0);
      totals[i / RUN][i % RUN] += term * weights[pair][down + i / RUN];
    }
  };

  fetch(begin);
#pragma unroll 1
  for (Offset first = begin; first < end; first += PAIRS) {
    bool is_extreme = false;
#pragma unroll
    for (int n = 0; n < WEIGHTS; ++n) {
      T weight = grads[n];
      if constexpr (IS_SCALED) {
        is_extreme |= !(is_moderate(weight) & is_moderate(lengths[n]));
        weight = lengths[n] == 0 ? T{} : moderate_quotient(weight, lengths[n]);
      }
      weights[pair_of(n)][row_of(n)] = weight;
    }
#pragma unroll
    for (int n = 0; n < OTHERS; ++n) others[other_of(n)][threadIdx.x % COLUMNS] = coordinates[n];
    if constexpr (IS_SCALED) {
      const u32 lanes = __ballot_sync(ALL_LANES, is_extreme);
      if (lane_id() == 0) extremes[warp_id()] = lanes;
    }
    __syncthreads();
    const bool rescales = IS_SCALED && (extremes[0] | extremes[1] | extremes[2] | extremes[3]);
    if (rescales) {
#pragma unroll 1
      for (int n = 0; n < WEIGHTS; ++n) {
        if constexpr (IS_SCALED) {
          const Offset row = top + row_of(n), pair = first + pair_of(n);
          const bool is_inside = row < sizes.m & pair < end;
          const T distance = element<T>(distances, batch, row, pair, is_inside);
          const T scale = scales[pair_of(n)][row_of(n)] = distance == 0 ? T{} : rescaling(distance);
          const T given = element<T>(grad, batch, row, pair, is_inside);
          weights[pair_of(n)][row_of(n)] = distance == 0 ? T{} : given / (distance * scale);
        }
      }
      __syncthreads();
    }
    fetch(first + PAIRS);
    if (rescales || end - first < PAIRS) {
#pragma unroll 1
      for (u32 pair = 0; pair < PAIRS && first + pair < end; ++pair) add_pair(pair, rescales);
    } else {
#pragma unroll 4
      for (u32 pair = 0; pair < PAIRS; ++pair) add_pair(pair, false);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < HEIGHT; ++i) {
    sink.store(sizes, Job<Offset>{batch, u32(at[0])}, Offset(top + down + i), left + across,
               totals[i]);
  }
}
