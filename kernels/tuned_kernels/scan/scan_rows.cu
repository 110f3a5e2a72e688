// Scans rows in one pass over memory. A row has `lanes` threads: a part of a warp, or else the
// whole block. They copy a tile into shared memory with neighbouring lanes on neighbouring packs,
// each scans `rounds` consecutive packs there, and they copy it out again. An odd `rounds` avoids
// bank conflicts. A tile that waits for earlier ones holds few registers, so many can wait at once.
//
// Packs start where the output is aligned, so rows of any width move 16 bytes at a time. A thread
// writes only the elements that it has read, so `out` may be `in`.
#include "scanning.cuh"

template <int PACK, typename Row>
INLINE u32 elements_past_alignment(const Row& row) {
  return reinterpret_cast<u64>(row.data) / sizeof(*row.data) % PACK;
}

// A row that is moved in packs. Positions wrap round, so those before its start are past its end.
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

  INLINE void stage_to(Element* shared, Offset at, Element padding) const {
    if (has_run(at, PACK)) return stage_pack<PACK>(shared, row.data + at);
    if constexpr (!is_staged_at_once<Element>) {
      auto pack = unrolled<PACK>([&](int) { return padding; });
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        if (at + i < length) pack[i] = *row.address({at + i});
      }
      return store_pack(shared, pack);
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (at + i < length) {
        stage_pack<1>(shared + i, row.address({at + i}));
      } else {
        shared[i] = padding;
      }
    }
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
    const u64 from = __cvta_generic_to_global(row.data + at);
    const u32 bytes = count * sizeof(Element);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
  }
};

// Past `inputs`, elements are the identity, so an exclusive scan with one more output ends with the
// total.
template <typename Op, typename T, int PACK, typename Across, typename In, typename Out,
          typename Offset = typename Across::Offset>
__global__ void __launch_bounds__(256, 5)
    scan_rows(Across rows, In in, Out out, Offset inputs, Offset outputs, u32 exclusive, u32 lanes,
              u32 rounds, u32 tiles_ahead, Tiling tiling) {
  using Scan = Terms<Op, T, In, Out>;
  // A pack of the input, and later one of the output.
  union alignas(16) Slot {
    typename Scan::Source sources[PACK];
    typename Scan::Result results[PACK];
  };
  __shared__ T shared_totals[WARP], shared_starts[WARP];

  Relay<Op, T> relay(tiling);
  const bool is_wide = lanes > WARP;
  const u32 group = is_wide ? WARP : lanes, place = threadIdx.x & (group - 1);
  const u32 first_moved = (threadIdx.x - place) * rounds + place, tile_size = lanes * rounds * PACK;
  Slot* const shared_moved = dynamic_shared<Slot>() + first_moved;
  Slot* const shared_scanned = dynamic_shared<Slot>() + threadIdx.x * rounds;

  const Offset row = is_wide ? relay.strand
                             : Offset(relay.strand) * divide_by_power(blockDim.x, lanes) +
                                   divide_by_power(threadIdx.x, lanes);
  if (row >= rows.count) inputs = outputs = 0;
  const auto position = rows.unravel(row);
  const u32 skew = out.along[0] == 1 ? elements_past_alignment<PACK>(out.row(position)) : 0;
  const PackedRow<PACK, typename In::Row, Offset> from(in.row(position), inputs, skew);
  const PackedRow<PACK, typename Out::Row, Offset> to(out.row(position), outputs, skew);

  // Of this thread's elements, each after a `change`.
  const auto total_of = [&](auto change) {
    T total = Op::template identity<T>();
    for (u32 round = 0; round < rounds; ++round) {
      const auto sources = load_pack<PACK>(shared_scanned[round].sources);
#pragma unroll
      for (int i = 0; i < PACK; ++i) total = Op::combine(total, change(Scan::value(sources[i])));
    }
    return total;
  };
  // From each thread's total, that of all that precedes it in its row.
  bool needs_second_scan = false;
  const auto before = [&](T total, auto before_part) {
    const auto in_group = scan_lanes<Op>(total, group);
    if (!is_wide) {
      if constexpr (is_guarded_sum<Op>) {
        needs_second_scan = __any_sync(ALL_LANES, Op::is_marked(total));
      }
      return in_group.before;
    }
    if (place == 0) shared_totals[warp_id()] = in_group.total;
    __syncthreads();
    if (warp_id() == 0) {
      shared_starts[place] =
          before_part(place < lanes / WARP ? shared_totals[place] : Op::template identity<T>());
    }
    needs_second_scan = relay.meet();
    return Op::combine(shared_starts[warp_id()], in_group.before);
  };
  const auto rewrite = [&](auto advance) {
    for (u32 round = 0; round < rounds; ++round) {
      const auto sources = load_pack<PACK>(shared_scanned[round].sources);
      store_pack(shared_scanned[round].results,
                 unrolled<PACK>([&](int i) { return advance(sources[i]); }));
    }
  };

  for (; relay.tile < relay.end; ++relay.tile) {
    const Offset first =
        Offset(relay.tile) * tile_size + (is_wide ? first_moved : place) * PACK - skew;
    for (u32 pack = 0; pack < rounds * group; pack += group) {
      from.stage_to(shared_moved[pack].sources, first + pack * PACK, Scan::padding());
    }
    if (tiles_ahead && threadIdx.x == 0) from.prefetch(first + tiles_ahead * tile_size, tile_size);
    await_staged();

    T total = total_of([](T value) { return value; });
    if constexpr (is_guarded_sum<Op>) total = Op::checked(total);
    T running = before(total, [&](T part) { return relay.before_part(part, relay.strand); });
    if (__builtin_expect(!needs_second_scan, true)) {
      rewrite([&](auto source) { return Scan::advance(running, source, exclusive); });
    } else if constexpr (is_guarded_sum<Op>) {
      T shrunk = before(total_of([](T value) { return Op::shrunk(value); }),
                        [&](T part) { return relay.before_shrunk_part(part, relay.strand); });
      rewrite([&](auto source) { return Scan::advance(running, shrunk, source, exclusive); });
    }
    __syncwarp();
    for (u32 pack = 0; pack < rounds * group; pack += group) {
      to.store(first + pack * PACK, load_pack<PACK>(shared_moved[pack].results));
    }
  }
}
