// Scans rows in one pass over memory, with neighbouring lanes along a row. A row has `lanes`
// threads: a part of a warp, or else the whole block. A warp takes ROUNDS * 32 consecutive packs,
// a pack per lane in each round, so accesses coalesce with no trip through shared memory.
//
// Packs start where the output is aligned, so rows of any width move 16 bytes at a time. A thread
// writes only the elements that it has read, so `out` may be `in`.
#include "scanning.cuh"

// `Op` on each element of an array: several scans that share their shuffles' latency.
template <typename Op>
struct Each {
  template <typename Values>
  static INLINE Values identity() {
    Values values;
#pragma unroll
    for (auto& value : values.items) reset(value);
    return values;
  }
  template <typename T, int N>
  static INLINE Array<T, N> combine(const Array<T, N>& earlier, const Array<T, N>& later) {
    return unrolled<N>([&](int i) { return Op::combine(earlier[i], later[i]); });
  }

 private:
  template <typename T>
  static INLINE void reset(T& value) {
    value = Op::template identity<T>();
  }
};

template <int PACK, typename Row>
INLINE u32 elements_past_alignment(const Row& row) {
  return reinterpret_cast<u64>(row.data) / sizeof(*row.data) % PACK;
}

// A row that is accessed in packs. Positions wrap round, so those before its start are past its
// end.
template <int PACK, typename Row, typename Offset>
struct PackedRow {
  using Element = typename Row::Element;

  Row row;
  Offset length;
  bool is_aligned;

  INLINE PackedRow(Row row, Offset length, u32 skew)
      : row(row),
        length(length),
        is_aligned(row.strides[0] == 1 && elements_past_alignment<PACK>(row) == skew) {}

  INLINE bool has_run(Offset at, Offset count) const {
    return is_aligned && at < length && at + count <= length;
  }

  INLINE Array<Element, PACK> load(Offset at, Element padding) const {
    if (has_run(at, PACK)) return load_pack<PACK>(row.data + at);
    return unrolled<PACK>(
        [&](int i) { return at + i < length ? *row.address({at + i}) : padding; });
  }

  INLINE void store(Offset at, const Array<Element, PACK>& pack) const {
    if (has_run(at, PACK)) return store_pack(row.data + at, pack);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (at + i < length) *row.address({at + i}) = pack[i];
    }
  }

  // Asks for a later tile to be brought into L2, so that memory stays busy while blocks wait.
  INLINE void prefetch(Offset at, u32 count) const {
#if __CUDA_ARCH__ >= 900
    if (PACK * sizeof(Element) != 16 || !has_run(at, count)) return;
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(row.data + at)),
        "r"(u32(count * sizeof(Element))));
#endif
  }
};

// Past `inputs`, elements are the identity, so an exclusive scan with one more output ends with the
// total.
template <typename Op, typename T, int PACK, typename Across, typename In, typename Out,
          typename Offset = typename Across::Offset>
__global__ void __launch_bounds__(256, 3)
    scan_rows_registers(Across rows, In in, Out out, Offset inputs, Offset outputs, u32 exclusive,
                        u32 lanes, u32, u32 tiles_ahead, Tiling tiling) {
  constexpr int ROUNDS = 8;
  using Scan = Terms<Op, T, In, Out>;
  __shared__ T shared_totals[WARP], shared_starts[WARP];

  Relay<Op, T> relay(tiling);
  const bool is_wide = lanes > WARP;
  const u32 group = is_wide ? WARP : lanes, per_round = group * PACK;
  const u32 tile_size = lanes * (ROUNDS * PACK);
  const u32 in_tile = (is_wide ? warp_id() * (WARP * ROUNDS) : 0) + (threadIdx.x & (group - 1));
  const Offset row = is_wide ? relay.strand
                             : Offset(relay.strand) * divide_by_power(blockDim.x, lanes) +
                                   divide_by_power(threadIdx.x, lanes);
  if (row >= rows.count) inputs = outputs = 0;
  const auto position = rows.unravel(row);
  const u32 skew = out.along[0] == 1 ? elements_past_alignment<PACK>(out.row(position)) : 0;
  const PackedRow<PACK, typename In::Row, Offset> from(in.row(position), inputs, skew);
  const PackedRow<PACK, typename Out::Row, Offset> to(out.row(position), outputs, skew);

  for (; relay.tile < relay.end; ++relay.tile) {
    const Offset first = Offset(relay.tile) * tile_size + in_tile * PACK - skew;
    const auto packs =
        unrolled<ROUNDS>([&](int r) { return from.load(first + r * per_round, Scan::padding()); });
    if (tiles_ahead && threadIdx.x == 0) from.prefetch(first + tiles_ahead * tile_size, tile_size);

    const auto of_packs = unrolled<ROUNDS>([&](int r) {
      T total = Scan::value(packs[r][0]);
#pragma unroll
      for (int i = 1; i < PACK; ++i) total = Op::combine(total, Scan::value(packs[r][i]));
      return total;
    });
    auto [starts, of_rounds] = scan_lanes<Each<Op>>(of_packs, group);
    T of_warp = of_rounds[0];
#pragma unroll
    for (int r = 1; r < ROUNDS; ++r) {
      starts[r] = Op::combine(of_warp, starts[r]);
      of_warp = Op::combine(of_warp, of_rounds[r]);
    }

    T start = Op::template identity<T>();
    if (is_wide) {
      if (lane_id() == 0) shared_totals[warp_id()] = of_warp;
      __syncthreads();
      if (warp_id() == 0) {
        const T part = lane_id() < lanes / WARP ? shared_totals[lane_id()] : start;
        shared_starts[lane_id()] = relay.before_part(part, relay.strand);
      }
      __syncthreads();
      start = shared_starts[warp_id()];
    }

#pragma unroll
    for (int r = 0; r < ROUNDS; ++r) {
      T running = Op::combine(start, starts[r]);
      const auto advance = [&](int i) { return Scan::advance(running, packs[r][i], exclusive); };
      to.store(first + r * per_round, unrolled<PACK>(advance));
    }
  }
}
