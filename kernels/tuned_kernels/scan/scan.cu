// Scans a vector in one pass over memory. A warp takes ROUNDS * 32 * PACK consecutive elements,
// and in each round a lane takes PACK of them, so accesses coalesce with no trip through shared
// memory. A block reads its whole tile before it writes, so `out` may be `in`.
#include "chain.cuh"
#include "numbers.cuh"
#include "packs.cuh"

// Past `count`, elements are the identity, so an exclusive scan with one more output ends with the
// total. `workspace` is a ticket counter and then the chain's cells. One block alone needs none.
template <typename Op, typename T, bool EXCLUSIVE, int THREADS, int ROUNDS, int PACK, typename In,
          typename Out>
__global__ void __launch_bounds__(THREADS)
    scan_vector(const In* in, u64 stride, u64 count, Out* out, u64 outputs, u64* workspace) {
  constexpr int PER_ROUND = WARP * PACK;
  const T identity = Op::template identity<T>();
  const bool is_chained = gridDim.x > 1;
  const u64 tile = is_chained ? draw_ticket(reinterpret_cast<u32*>(workspace)) : 0;
  const u64 start = tile * (THREADS * ROUNDS * PACK);
  const u64 first = start + warp_id() * (ROUNDS * PER_ROUND) + lane_id() * PACK;
  const bool is_whole = start + THREADS * ROUNDS * PACK <= count;

  Array<Array<T, PACK>, ROUNDS> values;
  if (is_whole) {
    const auto packs = unrolled<ROUNDS>(
        [&](int r) { return load_pack<PACK>(in + (first + r * PER_ROUND) * stride); });
    values = unrolled<ROUNDS>(
        [&](int r) { return unrolled<PACK>([&](int i) { return convert<T>(packs[r][i]); }); });
  } else {
    values = unrolled<ROUNDS>([&](int r) {
      return unrolled<PACK>([&](int i) {
        const u64 at = first + r * PER_ROUND + i;
        return at < count ? convert<T>(in[at * stride]) : identity;
      });
    });
  }

  Array<T, ROUNDS> before_in_warp;
  T of_warp = identity;
#pragma unroll
  for (int r = 0; r < ROUNDS; ++r) {
#pragma unroll
    for (int i = 1; i < PACK; ++i) values[r][i] = Op::combine(values[r][i - 1], values[r][i]);
    const auto lanes = warp_scan<Op>(values[r][PACK - 1]);
    before_in_warp[r] = Op::combine(of_warp, lanes.before);
    of_warp = Op::combine(of_warp, lanes.total);
  }
  const auto warps = scan_across_warps<Op, THREADS>(of_warp);
  const T before_tile = is_chained ? total_before<Op>(tile, warps.total, workspace + 1) : identity;

#pragma unroll
  for (int r = 0; r < ROUNDS; ++r) {
    const T before = Op::combine(before_tile, Op::combine(warps.before, before_in_warp[r]));
    const auto results = unrolled<PACK>([&](int i) {
      const int last = i - EXCLUSIVE;
      return convert<Out>(last < 0 ? before : Op::combine(before, values[r][last]));
    });
    const u64 at = first + r * PER_ROUND;
    if (is_whole) {
      store_pack(out + at, results);
    } else {
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        if (at + i < outputs) out[at + i] = results[i];
      }
    }
  }
}
