// A product of halves whose `a` has few rows, so that it is bound by reading `b` once.
//
// Both operands go straight from memory to the tensor cores' registers. A sum may take its terms in
// any order, so a lane reads RUN neighbours at a time and stands for whichever depths those are.
// A block has some columns. Its warps take turns along the depth, and meet once at the end.
#include "order.cuh"
#include "shared.cuh"

// A lane's 8 elements of a row, out of the 32 that it and its three neighbours have.
using Share = Array<u32, 4>;
constexpr u32 STEP = 32;

#define MMA(TYPE)                                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
      : "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3])             \
      : "r"(left[i]), "r"(right[i]), "r"(left[i + 1]), "r"(right[i + 1]), "r"(row[i]), \
        "r"(row[i + 1]))

// A lane gives column `lane / 4` of two eights of columns, and that row of eight rows. Its total
// [2 * j + e] is in the column that it gave of eight j, and in row `lane % 4 * 2 + e`.
template <typename T>
INLINE void add_step(Array<float, 4>& totals, const Share& left, const Share& right,
                     const Share& row) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (same_type<T, Half>) MMA("f16");
    if constexpr (same_type<T, BFloat16>) MMA("bf16");
  }
}

#undef MMA

// Zeros from `end` on. What is read only ONCE leaves L1 to the other operand.
template <int RUN, bool ONCE, typename Source>
INLINE Share read_share(const Source& source, Spot<u32> row, u32 first, u32 end) {
  const u32 own = first + lane_id() % 4 * RUN;
  const auto* from = source.elements.data + (row.offset + own);
  if constexpr (ONCE && RUN == 8) {
    Share share = {};
    asm volatile(
        "{ .reg .pred p; setp.lt.u32 p, %5, %6; "
        "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(share[0]), "+r"(share[1]), "+r"(share[2]), "+r"(share[3])
        : "l"(__cvta_generic_to_global(from)), "r"(own), "r"(end));
    return share;
  } else {
    return bit_cast<Share>(unrolled<8 / RUN>(
        [&](int i) { return load_if<2 * RUN>(own + 4 * RUN * i < end, from + 4 * RUN * i); }));
  }
}

// The same share as with a RUN of 8, from a row of any alignment. It reads 8 elements further each
// way.
template <typename Source>
INLINE Share read_shifted_share(const Source& source, Spot<u32> row, u32 first) {
  return bit_cast<Share>(
      load_shifted_pack<8>(source.elements.data + (row.offset + first + lane_id() % 4 * 8)));
}

// A warp's turn is UNROLL steps, whose loads are all in flight at once.
template <int ROWS, int COLUMNS, int UNROLL, int RUN, typename Sizes, typename A, typename B,
          typename Ring, typename Sink>
__global__ void __launch_bounds__(512, 1)
    product_of_few_rows(Sizes sizes, A a, B b, Ring, Sink sink, TileOrder<u32> order) {
  const auto tile = order.template tile<ROWS, COLUMNS>(blockIdx.x, sizes.k);
  const u32 warps = blockDim.x / WARP, own = lane_id() / 4;
  // Rows past the end repeat the last. Their results are dropped.
  const auto rows = unrolled<ROWS / 8>(
      [&](int i) { return a.row(tile.job.batch, min(tile.row + 8 * i + own, sizes.m - 1)); });
  const auto columns = unrolled<COLUMNS / 8>(
      [&](int j) { return b.row(tile.job.batch, min(tile.column + 8 * j + own, sizes.n - 1)); });

  Array<float, 4> totals[ROWS / 8][COLUMNS / 16] = {};
  const auto add_turn = [&](auto read_b, auto read_a) {
    const auto of_b = unrolled<COLUMNS / 8>([&](int j) {
      return unrolled<UNROLL>([&](int u) { return read_b(columns[j], u * STEP); });
    });
    const auto of_a = unrolled<ROWS / 8>(
        [&](int i) { return unrolled<UNROLL>([&](int u) { return read_a(rows[i], u * STEP); }); });
#pragma unroll
    for (int n = 0; n < ROWS / 8 * (COLUMNS / 16) * UNROLL; ++n) {
      const int j = n % (COLUMNS / 16), i = n / (COLUMNS / 16) % (ROWS / 8);
      const int u = n / (COLUMNS / 16) / (ROWS / 8);
      add_step<typename A::Element>(totals[i][j], of_b[2 * j][u], of_b[2 * j + 1][u], of_a[i][u]);
    }
  };
#pragma unroll 1
  for (u32 k = tile.begin + warp_id() * UNROLL * STEP; k < tile.end; k += warps * UNROLL * STEP) {
    // L1 takes as long over a narrow load as over a wide one, so those are left to a row's ends.
    if (RUN <= 2 && k >= 8 && k + UNROLL * STEP + 8 <= tile.end) {
      add_turn([&](Spot<u32> row, u32 step) { return read_shifted_share(b, row, k + step); },
               [&](Spot<u32> row, u32 step) { return read_shifted_share(a, row, k + step); });
    } else {
      add_turn([&](Spot<u32> row,
                   u32 step) { return read_share<RUN, true>(b, row, k + step, tile.end); },
               [&](Spot<u32> row, u32 step) {
                 return read_share<RUN, false>(a, row, k + step, tile.end);
               });
    }
  }

  // The margin gives each lane its own bank.
  auto* const of_warps = dynamic_shared<float[ROWS][COLUMNS + 4]>();
#pragma unroll
  for (int n = 0; n < ROWS / 8 * (COLUMNS / 16) * 4; ++n) {
    const int e = n % 4, j = n / 4 % (COLUMNS / 16), i = n / 4 / (COLUMNS / 16);
    of_warps[warp_id()][8 * i + lane_id() % 4 * 2 + e % 2][16 * j + e / 2 * 8 + own] =
        totals[i][j][e];
  }
  __syncthreads();
  for (u32 n = threadIdx.x; n < ROWS * COLUMNS; n += blockDim.x) {
    Array<float, 1> total = {};
#pragma unroll 4
    for (u32 warp = 0; warp < warps; ++warp) total[0] += of_warps[warp][n / COLUMNS][n % COLUMNS];
    sink.store(sizes, tile.job, tile.row + n / COLUMNS, tile.column + n % COLUMNS, total);
  }
}
