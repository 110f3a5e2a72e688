// Scans along an outer dimension in one pass over memory, with neighbouring lanes in neighbouring
// rows. A strand is a strip of `lanes` * PACK rows. A tile has `tiling.radix` layers of threads,
// each of which keeps `steps` consecutive positions in shared memory of its own. Only the layers'
// totals are exchanged, and they are turned so that a warp's shuffles run along the scan.
//
// A thread writes only the elements that it has read, so `out` may be `in`.
#include "scanning.cuh"

template <typename Op, typename T, int PACK, typename Across, typename In, typename Out,
          typename Offset = typename Across::Offset>
__global__ void __launch_bounds__(512, 2)
    scan_columns(Across rows, In in, Out out, Offset length, u32 exclusive, u32 lanes, u32 steps,
                 Tiling tiling) {
  using Scan = Terms<Op, T, In, Out>;
  using Packed = Each<Op, T, PACK>;
  using Totals = typename Packed::Totals;
  struct alignas(sizeof(Totals) < 16 ? sizeof(Totals) : 16) Cell {
    Totals totals;
  };

  Relay<Packed, Totals, Op> relay(tiling);
  const u32 layers = tiling.radix, pitch = blockDim.x * PACK;
  const u32 lane = threadIdx.x & (lanes - 1), layer = divide_by_power(threadIdx.x, lanes);
  const u32 turned_lane = divide_by_power(threadIdx.x, layers);
  auto* const shared_tile = dynamic_shared<typename Scan::Source>();
  auto* const shared_packs = shared_tile + threadIdx.x * PACK;
  // A spare cell for each lane keeps both ways of looking at them free of bank conflicts.
  Cell* const shared_cells = reinterpret_cast<Cell*>(shared_tile + steps * pitch);
  Cell& shared_own = shared_cells[lane * (layers + 1) + layer];
  Cell& shared_turned = shared_cells[threadIdx.x + turned_lane];

  const Offset row = (Offset(relay.strand) * lanes + lane) * PACK;
  if (row >= rows.count) length = 0;
  const auto position = rows.unravel(row);
  const auto from = in.row(position);
  const auto to = out.row(position);

  for (; relay.tile < relay.end; ++relay.tile) {
    const Offset first = (Offset(relay.tile) * layers + layer) * steps;
    const u32 count = first >= length ? 0 : length - first < steps ? length - first : steps;
    if constexpr (is_staged_at_once<typename Scan::Source, PACK>) {
      for (u32 step = 0; step < count; ++step) {
        stage_pack<PACK>(shared_packs + step * pitch, from.address({first + step}));
      }
    } else {
      constexpr int LOADS = 16;
      for (u32 step = 0; step < count; step += LOADS) {
        // Past the end, a thread copies its last pack again.
        const auto nth = [&](int u) { return step + u < count ? step + u : count - 1; };
        const auto packs =
            unrolled<LOADS>([&](int u) { return load_pack<PACK>(from.address({first + nth(u)})); });
#pragma unroll
        for (int u = 0; u < LOADS; ++u) store_pack(shared_packs + nth(u) * pitch, packs[u]);
      }
    }
    await_staged();

    // Of this thread's elements, each after a `change`.
    const auto totals_of = [&](auto change) {
      Totals totals = Packed::template identity<Totals>();
      for (u32 step = 0; step < count; ++step) {
        const auto sources = load_pack<PACK>(shared_packs + step * pitch);
        const auto value = [&](int i) { return change(Scan::value(sources[i])); };
        totals = Packed::combine(totals, unrolled<PACK>(value));
      }
      return totals;
    };
    const auto rewrite = [&](auto advance) {
      for (u32 step = 0; step < count; ++step) {
        const auto sources = load_pack<PACK>(shared_packs + step * pitch);
        store_pack(to.address({first + step}),
                   unrolled<PACK>([&](int i) { return advance(i, sources[i]); }));
      }
    };

    const u32 chain = relay.strand * lanes + turned_lane;
    Totals running = totals_of([](T value) { return value; });
    if constexpr (is_guarded_sum<Op>) running = Op::checked(running);
    shared_own.totals = running;
    __syncthreads();
    shared_turned.totals = relay.before_part(shared_turned.totals, chain);
    const bool needs_second_scan = relay.meet();
    running = shared_own.totals;
    if (__builtin_expect(!needs_second_scan, true)) {
      rewrite([&](int i, auto source) { return Scan::advance(running[i], source, exclusive); });
    } else if constexpr (is_guarded_sum<Op>) {
      shared_own.totals = totals_of([](T value) { return Op::shrunk(value); });
      __syncthreads();
      shared_turned.totals = relay.before_shrunk_part(shared_turned.totals, chain);
      __syncthreads();
      Totals shrunk = shared_own.totals;
      rewrite([&](int i, auto source) {
        return Scan::advance(running[i], shrunk[i], source, exclusive);
      });
    }
  }
}
