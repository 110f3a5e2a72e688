// A row that a team of threads works on: a few statistics of it, and then a visit to each element.
//
// The team, from part of a warp to a cluster of blocks, strides through the row, and each thread
// loads ITEMS packs at once. A RAGGED row starts or ends inside a pack. The elements at its two
// ends then go to the team's first threads, one each, so that no pack needs a mask.
#pragma once

#include "../reduce/folds.cuh"
#include "../reduce/team.cuh"
#include "cluster.cuh"
#include "lookahead.cuh"
#include "window.cuh"

// Where a row stays between its statistics. In registers it is read once: as `stored` it takes the
// fewest, and as `computed` it need not be converted again. Memory is read again, mostly from L2.
enum class Kept { stored, computed, in_memory };

struct NoCluster {
  INLINE explicit NoCluster(u32) {}

  template <typename Op, typename T>
  INLINE T total(T own) {
    return own;
  }
};

// How a kernel holds its rows. Values are computed in T.
template <typename T_, int PACK_, int ITEMS_, Kept KEPT_, bool RAGGED_, typename Peers_>
struct Holding {
  using T = T_;
  using Peers = Peers_;
  using Reread = Holding<T, PACK_, 1, Kept::in_memory, RAGGED_, Peers>;
  static constexpr int PACK = PACK_, ITEMS = ITEMS_;
  static constexpr Kept KEPT = KEPT_;
  static constexpr bool RAGGED = RAGGED_;
};

// One thread's part in a row. `Tensors` are that row of each of a kernel's tensors, and have:
//   load<N>(window, column, step)   N packs of whatever is to be held, each a `Stored<PACK>`
//   values<T>(stored)               the elements that the statistics are of
//   loaded(window, column, stored)  a chance to act on each pack, before any is overwritten
//   anchor()                        the address to which packs are aligned
template <typename Held, typename Columns, typename Tensors>
struct SharedRow {
  using T = typename Held::T;
  using Offset = typename Columns::Offset;
  static constexpr int PACK = Held::PACK, ITEMS = Held::ITEMS;
  static constexpr Kept KEPT = Held::KEPT;
  static constexpr bool RAGGED = Held::RAGGED;
  using Batch = Array<typename Tensors::template Stored<PACK>, ITEMS>;

  const Team& team;
  typename Held::Peers& peers;
  Tensors tensors;
  Window<1, Columns> whole;
  Window<PACK, Columns> packs;
  Offset start, step, loose_column;  // Of this thread's packs; of its element at an end.
  bool is_led_here;                  // True in one thread of a row that exists.
  T share, first;                    // One over the width; the row's first element.
  typename Tensors::template Stored<1> loose;
  Batch stored;
  Array<Array<T, PACK>, ITEMS> computed;

  INLINE void open() {
    first = values(tensors.template load<1>(whole, Offset(0), step)[0])[0];
    if constexpr (RAGGED) loose = tensors.template load<1>(whole, loose_column, step)[0];
    if constexpr (KEPT != Kept::in_memory)
      stored = tensors.template load<ITEMS>(packs, start, step);
    share = 1 / T(whole.columns.count);
    if constexpr (RAGGED) tensors.loaded(whole, loose_column, loose);
#pragma unroll
    for (int item = 0; item < ITEMS * (KEPT != Kept::in_memory); ++item) {
      tensors.loaded(packs, start + item * step, stored[item]);
      if constexpr (KEPT == Kept::computed) computed[item] = pinned(values(stored[item]));
    }
  }

  // The same row, from memory. A rare path that uses it costs the common one no registers.
  INLINE auto reread() const {
    return SharedRow<typename Held::Reread, Columns, Tensors>{
        team, peers,        tensors,     whole, packs, start,
        step, loose_column, is_led_here, share, first, loose};
  }

  // Combines `term` of every element.
  template <typename Op, typename Term>
  INLINE T total(Term term) const {
    return total_by_packs<Op>([&](const auto&, Offset, const auto&, const auto& values) {
      return unrolled<sizeof(values) / sizeof(T)>([&](int i) { return term(values[i]); });
    });
  }

  // The same for `terms(window, column, stored, values)`, which gives those of a whole pack.
  template <typename Op, typename Terms>
  INLINE T total_by_packs(Terms terms) const {
    T own = Op::template identity<T>();
    if constexpr (RAGGED) {
      if (whole.has(loose_column)) own = terms(whole, loose_column, loose, values(loose))[0];
    }
    for_packs([&](Offset column, const auto& pack, const auto& values) {
      const T of_pack = fold<Op>(terms(packs, column, pack, values));
      own = packs.has(column) ? Op::combine(own, of_pack) : own;
    });
    return peers.template total<Op>(team.total<Op, true>(own));
  }

  // Calls `visit(window, column, stored, values)` for each of this thread's packs. It comes last.
  template <typename Visit>
  INLINE void finish(Visit visit) const {
    for_packs([&](Offset column, const auto& pack, const auto& values) {
      if constexpr (KEPT == Kept::in_memory) tensors.loaded(packs, column, pack);
      if (packs.has(column)) visit(packs, column, pack, values);
    });
    if constexpr (RAGGED) {
      if (whole.has(loose_column)) visit(whole, loose_column, loose, values(loose));
    }
  }

 private:
  template <typename Stored>
  static INLINE auto values(const Stored& pack) {
    return Tensors::template values<T>(pack);
  }

  template <typename Visit>
  INLINE void for_packs(Visit visit) const {
    const auto in_batch = [&](const Batch& batch, Offset column) {
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        visit(column + item * step, batch[item],
              KEPT == Kept::computed ? computed[item] : values(batch[item]));
      }
    };
    if constexpr (KEPT == Kept::in_memory) {
#pragma unroll 1
      for (Offset column = start; column < packs.end; column += ITEMS * step) {
        in_batch(tensors.template load<ITEMS>(packs, column, step), column);
      }
    } else {
      in_batch(stored, start);
    }
  }

  // Left alone, the compiler would save the registers and convert again at each use.
  static INLINE Array<float, PACK> pinned(Array<float, PACK> values) {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (float& value : values.items) asm volatile("" : "+f"(value));
#endif
    return values;
  }
};

// Loads the row at `place` of the `given` tensors, and calls `work` with it. Past the last row a
// team gets an empty one, so that it still takes part in barriers.
template <typename Held, template <typename...> class Tensors, typename Rows, typename Columns,
          typename Work, typename... Given>
INLINE void with_row(const Team& team, const Place<typename Rows::Offset>& place, const Rows& rows,
                     const Columns& columns, Work work, const Given&... given) {
  using Offset = typename Rows::Offset;
  constexpr int PACK = Held::PACK;
  const bool has_row = place.row < rows.count;
  const auto at = rows.unravel(has_row ? place.row : 0);
  using OfRow = Tensors<decltype(given.row(at))...>;
  const OfRow tensors = {given.row(at)...};

  const Offset width = has_row ? columns.count : 0;
  const Offset to_alignment =
      -reinterpret_cast<u64>(tensors.anchor()) / sizeof(*tensors.anchor()) % PACK;
  const Offset head = Held::RAGGED && has_row ? to_alignment : 0;
  const Offset in_packs = Held::RAGGED ? (width - head) / PACK * PACK : width;
  typename Held::Peers peers(team.blocks.value);
  SharedRow<Held, Columns, OfRow> row = {team,
                                         peers,
                                         tensors,
                                         {columns, width},
                                         {columns, head + in_packs},
                                         head + place.member * PACK,
                                         place.members * PACK,
                                         place.member + (place.member < head ? 0 : in_packs),
                                         has_row && place.member == 0};
  row.open();
  work(row);
}
