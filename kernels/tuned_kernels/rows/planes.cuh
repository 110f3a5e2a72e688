// Walking the planes of a batch of images. A plane is one channel of one sample, or of all of them.
//
// A thread stays with its planes, so it keeps their statistics in registers. Its packs run along
// one plane, or ACROSS neighbouring planes where the channels are innermost. Several blocks may
// share a plane, and each then leaves a partial result for the next launch to combine.
#pragma once

#include "../reduce/folds.cuh"
#include "../reduce/team.cuh"
#include "dependent_launch.cuh"
#include "packs.cuh"
#include "rows.cuh"

constexpr int SWEEP_THREADS = 512;  // At most.

// Planes are numbered by sample and then by channel. `per_group` neighbours share their statistics,
// which are of `count` elements. Each plane has `blocks` partial results.
struct Grouping {
  Divisor<u64> channels, per_group;
  u64 planes, blocks;
  double count, eps;

  INLINE u64 groups() const { return per_group.divide(planes); }
  INLINE u64 channel_of(u64 plane) const { return plane - channels.divide(plane) * channels.value; }
};

// A thread computes in T, and has ITEMS packs of each tensor in flight.
template <typename T_, int PACK_, bool ACROSS_, int ITEMS_>
struct Packing {
  using T = T_;
  static constexpr int PACK = PACK_, ITEMS = ITEMS_, PLANES = ACROSS_ ? PACK : 1;
  static constexpr bool ACROSS = ACROSS_;
};

// One thread's part. `Rows` and `Columns` count packs, and not elements. A MIRRORED sweep starts
// where the one before it ended, and so finds its first data in L2.
template <typename Packed, bool MIRRORED, typename Rows, typename Columns>
class Sweep : public Packed {
 public:
  using Offset = typename Rows::Offset;
  using Packed::ACROSS;
  using Packed::ITEMS;
  using Packed::PACK;
  using Packed::PLANES;
  using typename Packed::T;

  INLINE Sweep(const Team& team, const Rows& rows, const Columns& columns)
      : team(team), rows(rows), columns(columns), place(team.place<Offset>()) {
    at = rows.unravel(row_at(place.row));
    at[0] *= PLANES;
    width = place.row < rows.count ? columns.count : 0;
  }

  // Which of the thread's planes an element of a pack is in.
  static INLINE int plane_of(int element) { return ACROSS ? element : 0; }

  // Takes a small step for the block's own planes, each of which is a group. All the blocks that
  // share a plane write the same bits, so each may read them after a barrier of its own.
  template <typename Step>
  INLINE void begin_with(const Step& step, const Grouping& grouping) const {
    const u32 own_rows = team.spans_per_block << team.spread_bits, planes = own_rows * PLANES;
    const u32 lanes = Math<>::minimum(blockDim.x / planes, u32(WARP));
    const u32 number = threadIdx.x / lanes, member = threadIdx.x % lanes;
    const Offset row = Offset(team.blocks.divide(blockIdx.x)) * own_rows + number / PLANES;
    const bool exists = number < planes && row < rows.count;
    const u64 plane = exists ? u64(row_at(row)) * PLANES + number % PLANES : grouping.planes;
    step.apply(Team{{lanes}}, Place<u64>{plane, member, lanes, place.block, member == 0}, grouping);
    __syncthreads();
  }

  // `make(plane)` for each of the thread's planes. Where they are several, the block's threads make
  // one each, so that their reads coalesce. It may be called once.
  template <typename Make>
  INLINE auto for_planes(Make make) const {
    if constexpr (PLANES == 1) {
      return unrolled<1>([&](int) { return make(u64(row_at(place.row))); });
    } else {
      using Made = decltype(make(0));
      constexpr int FIELDS = sizeof(Made) / sizeof(T);
      __shared__ T shared[FIELDS][PLANES][WARP + 1];
      const u32 own = threadIdx.x & ((1u << team.spread_bits) - 1);
      const u32 slot = threadIdx.x / PLANES, plane = threadIdx.x % PLANES;
      if (slot >> team.spread_bits == 0) {
        const u64 row = row_at(place.row - own + slot);
        const auto fields = bit_cast<Array<T, FIELDS>>(make(row * PLANES + plane));
#pragma unroll
        for (int field = 0; field < FIELDS; ++field) shared[field][plane][slot] = fields[field];
      }
      __syncthreads();
      return unrolled<PLANES>([&](int i) {
        return bit_cast<Made>(unrolled<FIELDS>([&](int field) { return shared[field][i][own]; }));
      });
    }
  }

  // Calls `visit(first)` for each batch of ITEMS packs.
  template <typename Visit>
  INLINE void for_batches(Visit visit) const {
#pragma unroll 1
    for (Offset first = place.member; first < width; first += ITEMS * place.members) visit(first);
  }

  INLINE bool has(Offset first, int item) const { return first + item * place.members < width; }

  // A batch as it is stored. A pack past the end repeats the first, so that no load has a branch.
  template <typename View>
  INLINE auto load(const View& view, Offset first) const {
    if constexpr (is_given<View>) {
      return unrolled<ITEMS>([&](int item) {
        return load_pack<PACK>(address(view, first, has(first, item) ? item : 0));
      });
    } else {
      return Array<Absent, ITEMS>{};
    }
  }

  // The values of a pack of `View`. Those of an absent one change no sum.
  template <typename View, typename Stored>
  static INLINE Array<T, PACK> values(const View&, const Stored& pack) {
    if constexpr (is_given<View>) {
      return widened<T>(unrolled<PACK>([&](int i) { return View::Row::resolve(pack[i]); }));
    } else {
      return unrolled<PACK>([](int) { return T(-0.0); });
    }
  }

  template <typename View, typename Value>
  INLINE void store(const View& view, Offset first, int item, Value value) const {
    if constexpr (is_given<View>) {
      const auto rounded = [&](int i) { return convert<typename View::Element>(value(i)); };
      if (has(first, item)) store_pack(address(view, first, item), unrolled<PACK>(rounded));
    }
  }

  // Combines the block's `own`, and leaves `part(total, i)` among the partials of each plane.
  template <typename Op, typename Own, typename Partial, typename Part>
  INLINE void leave(Own own, Partial* partials, Part part) const {
    const Own total = team.total<Op, false>(own);
    if (!place.leads_block || place.row >= rows.count) return;
#pragma unroll
    for (int i = 0; i < PLANES; ++i) {
      const u64 plane = u64(row_at(place.row)) * PLANES + i;
      partials[plane * team.blocks.value + place.block] = part(total, i);
    }
  }

 private:
  const Team& team;
  const Rows& rows;
  const Columns& columns;
  const Place<Offset> place;
  typename Rows::Position at;
  Offset width;

  // Past the last row, a thread has the first, with no columns.
  INLINE Offset row_at(Offset number) const {
    return number >= rows.count ? 0 : MIRRORED ? rows.count - 1 - number : number;
  }

  template <typename View>
  INLINE auto address(const View& view, Offset first, int item) const {
    const Offset column = first + item * place.members;
    auto position = columns.unravel(MIRRORED ? width - 1 - column : column);
    position[0] *= PACK / PLANES;
    return view.row(at).address(position);
  }
};

// `step` is a small step that has no launch of its own, or is `Absent`.
template <typename Pass, typename Packed, typename Rows, typename Columns, typename Step,
          typename... Given>
__global__ void __launch_bounds__(SWEEP_THREADS, 1)
    sweep_planes(Team team, Rows rows, Columns columns, Grouping grouping, Step step,
                 Given... given) {
  const Sweep<Packed, Pass::MIRRORED, Rows, Columns> sweep(team, rows, columns);
  take_turn();
  if constexpr (is_given<Step>) sweep.begin_with(step, grouping);
  Pass::apply(sweep, grouping, given...);
}

// A small step between or after the sweeps. A team is at most a warp.
template <typename Step>
__global__ void __launch_bounds__(SWEEP_THREADS, 1)
    combine_planes(Team team, Grouping grouping, Step step) {
  take_turn();
  step.apply(team, team.place<u64>(), grouping);
}
