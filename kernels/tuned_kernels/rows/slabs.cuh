// Short rows whose width leaves no pack aligned. Where such rows follow one another with no gap, a
// block's rows are one run of memory: a slab. Slabs move to and from shared memory in packs, and
// the teams work on them there an element at a time.
#pragma once

#include "shared_row.cuh"

// Where a block's slabs lie. Each is `elements` long, and has room for `room`.
struct Slabs {
  u32 elements, room;
  char* next;

  // A slab starts as far into a pack as its source does.
  template <typename Element>
  INLINE Element* place(const Element* source) {
    char* const start = next + reinterpret_cast<u64>(source) % 16;
    next += room * sizeof(Element) + 16;
    return reinterpret_cast<Element*>(start);
  }

  // Moves the packs with `move_pack`, and the elements at the two ends singly.
  template <typename Element, typename Move>
  INLINE void copy(Element* to, const Element* from, Move move_pack) const {
    constexpr u32 PACK = 16 / sizeof(Element);
    const u32 to_alignment = -reinterpret_cast<u64>(from) % 16 / sizeof(Element);
    const u32 head = Math<>::minimum(to_alignment, elements), packs = (elements - head) / PACK;
#pragma unroll 1
    for (u32 n = threadIdx.x; n < packs; n += blockDim.x) {
      move_pack(reinterpret_cast<Word<16>*>(to + head) + n,
                reinterpret_cast<const Word<16>*>(from + head) + n);
    }
    const u32 loose = threadIdx.x + (threadIdx.x < head ? 0 : packs * PACK);
    if (loose < elements) to[loose] = from[loose];
  }
};

// A tensor that moves as a slab, and one that stays where it is though its rows have gaps. Any
// other stays too, and is dense along a row or has one element for it.
template <typename Given>
struct Moved {
  Given given;
};
template <typename Given>
struct Strided {
  Given given;
};

// One thread's elements of a row, as a row of their own.
template <u32 LANES, bool DENSE, typename Row>
INLINE Row own_part(Row row) {
  if constexpr (is_given<Row>) {
    if (DENSE) row.strides[0] = 1;
    row.data += threadIdx.x % LANES * row.strides[0], row.strides[0] *= LANES;
  }
  return row;
}

template <u32 LANES, bool DENSE, Access ACCESS, typename Row>
INLINE Operand<ACCESS, Row> own_part(Operand<ACCESS, Row> operand) {
  return {own_part<LANES, DENSE>(operand.view)};
}

// A team reads the row at `source` of a slab, which is at `at` in its tensor, and writes `own`.
template <typename Position>
struct Seat {
  u32 own, source;
  Position at;
};

// Where the teams find a tensor's rows from `first` on.
template <u32 LANES, typename Given, bool DENSE = true>
struct Slab {
  Given far;

  INLINE Slab(Slabs&, const Given& given, u64) : far(given) {}

  template <typename Position>
  INLINE auto part(const Seat<Position>& seat) const {
    return own_part<LANES, DENSE>(far.row(seat.at));
  }

  INLINE void store(const Slabs&) const {}
};

template <u32 LANES, typename Given>
struct Slab<LANES, Strided<Given>> : Slab<LANES, Given, false> {
  INLINE Slab(Slabs& slabs, const Strided<Given>& strided, u64 first)
      : Slab<LANES, Given, false>(slabs, strided.given, first) {}
};

template <u32 LANES, typename View>
struct Slab<LANES, Moved<View>> {
  View far, near;

  template <typename Offset>
  INLINE Slab(Slabs& slabs, const Moved<View>& moved, Offset first)
      : far(moved.given), near(moved.given) {
    far.data += first * far.across[0];
    near.data = slabs.place(far.data);
  }

  template <typename Position>
  INLINE auto part(const Seat<Position>& seat) const {
    return own_part<LANES, true>(near.row({seat.own}));
  }

  INLINE void store(const Slabs& slabs) const {
    slabs.copy(far.data, near.data, [](auto* to, const auto* from) { *to = *from; });
  }
};

template <u32 LANES, Access ACCESS, typename View>
struct Slab<LANES, Moved<Operand<ACCESS, View>>> : Slab<LANES, Moved<View>> {
  template <typename Offset>
  INLINE Slab(Slabs& slabs, const Moved<Operand<ACCESS, View>>& moved, Offset first)
      : Slab<LANES, Moved<View>>(slabs, {moved.given.view}, first) {
    slabs.copy(this->near.data, this->far.data, [](auto* to, auto* from) { stage(to, from); });
  }

  template <typename Position>
  INLINE auto part(const Seat<Position>& seat) const {
    return own_part<LANES, true>(
        Operand<ACCESS, typename View::Row>{this->near.row({seat.source})});
  }

  INLINE void store(const Slabs&) const {}
};

// As `with_row`, for each of the block's rows.
//
// LANES threads share a row, and each has at least SURE of its elements. Both are fixed here, so
// that an element costs no address and no test: instructions are what bounds these rows.
// A warp's rows lie 2^`spacing_bits` apart, which is what spreads them best over the banks.
template <typename Held, template <typename...> class Tensors, u32 LANES, u32 SURE, typename Rows,
          typename Columns, typename Work, typename... Given>
INLINE void with_slab_row(const Rows& rows, const Columns& columns, u32 spacing_bits, Work work,
                          const Given&... given) {
  using Offset = typename Rows::Offset;
  const u32 teams = blockDim.x / LANES, member = threadIdx.x % LANES;
  const u32 turn = warp_id() & (1 << spacing_bits) - 1;
  const u32 own = (warp_id() - turn) * (WARP / LANES) + (lane_id() / LANES << spacing_bits) + turn;
  const Offset first = Offset(blockIdx.x) * teams;
  const u32 count = Math<>::minimum(rows.count - first, Offset(teams));
  const u32 width = columns.count;
  // A team past the last row repeats that one, into a part of the slabs that is not stored.
  const u32 source = Math<>::minimum(own, count - 1);
  const Seat<typename Rows::Position> seat = {own, source, {first + source}};
  // The remainder changes nothing, but shows the compiler which elements need no test.
  const u32 further = ((width - member + LANES - 1) / LANES - SURE) % WARP;
  const Window<1, Columns> part = {columns, SURE + further};
  Slabs slabs = {count * width, teams * width + 15 & ~15u, dynamic_shared<char>()};

  const auto in_slabs = [&](const auto&... each) {
    await_staged();
    using OfRow = Tensors<decltype(each.part(seat))...>;
    const Team team = {{LANES}};
    NoCluster peers(1);
    SharedRow<Held, Columns, OfRow> row = {team, peers, {each.part(seat)...},      part, part, 0,
                                           1,    0,     own < count && member == 0};
    row.open();
    if constexpr (LANES > 1) row.first = shuffle(row.first, lane_id() - member);
    work(row);
    __syncthreads();
    (each.store(slabs), ...);
  };
  in_slabs(Slab<LANES, Given>(slabs, given, first)...);
}
