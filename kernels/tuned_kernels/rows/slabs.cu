// `normalise.cu` for short rows whose width leaves no pack aligned. Where such rows follow one
// another with no gap, a block's rows are one run of memory: a slab. Slabs move to and from shared
// memory in packs, and the teams work on them there an element at a time.
#include "normalise.cu"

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

// A tensor's rows from `first` on: where they are, and where the teams find them.
template <typename View>
struct Slab {
  View far, near;

  template <typename Offset>
  INLINE Slab(Slabs& slabs, View view, Offset first) : far(view), near(view) {
    far.data += first * view.across[0];
    near.data = slabs.place(far.data);
  }

  INLINE auto row(u32 number) const { return near.row({number}); }

  INLINE void store(const Slabs& slabs) const {
    slabs.copy(far.data, near.data, [](auto* to, const auto* from) { *to = *from; });
  }
};

template <Access ACCESS, typename View>
struct Slab<Operand<ACCESS, View>> : Slab<View> {
  template <typename Offset>
  INLINE Slab(Slabs& slabs, const Operand<ACCESS, View>& operand, Offset first)
      : Slab<View>(slabs, operand.view, first) {
    slabs.copy(this->near.data, this->far.data, [](auto* to, auto* from) { stage(to, from); });
  }

  INLINE auto row(u32 number) const {
    return Operand<ACCESS, typename View::Row>{Slab<View>::row(number)};
  }
};

template <>
struct Slab<Absent> {
  INLINE Slab(Slabs&, Absent, u64) {}
  INLINE Absent row(u32) const { return {}; }
  INLINE void store(const Slabs&) const {}
};

// One thread's elements of a dense row, as a row of their own.
template <u32 LANES, typename Row>
INLINE Row own_part(Row row) {
  if constexpr (is_given<Row>) row.data += threadIdx.x % LANES, row.strides[0] = LANES;
  return row;
}

template <u32 LANES, Access ACCESS, typename Row>
INLINE Operand<ACCESS, Row> own_part(Operand<ACCESS, Row> operand) {
  return {own_part<LANES>(operand.view)};
}

template <typename... Given>
INLINE RowTensors<Given...> row_tensors(Given... given) {
  return {given...};
}

// LANES threads share a row, and each has at least SURE of its elements. Both are fixed here, so
// that an element costs no address and no test: instructions are what bounds these rows.
// A warp's rows lie 2^`spacing_bits` apart, which is what spreads them best over the banks.
template <typename Formula, typename Held, u32 LANES, u32 SURE, typename Rows, typename Columns,
          typename In, typename Residual, typename Weight, typename Bias, typename Out,
          typename Sums, typename Mean, typename InverseDeviation>
__global__ void __launch_bounds__(128)
    normalise_slabs(Rows rows, Columns columns, double eps, u32 spacing_bits, In in,
                    Residual residual, Weight weight, Bias bias, Out out, Sums sums, Mean mean,
                    InverseDeviation inverse_deviation) {
  using Offset = typename Rows::Offset;
  const u32 teams = blockDim.x / LANES, member = threadIdx.x % LANES;
  const u32 turn = warp_id() & (1 << spacing_bits) - 1;
  const u32 own = (warp_id() - turn) * (WARP / LANES) + (lane_id() / LANES << spacing_bits) + turn;
  const Offset first = Offset(blockIdx.x) * teams;
  const u32 count = Math<>::minimum(rows.count - first, Offset(teams));
  const u32 width = columns.count;
  Slabs slabs = {count * width, teams * width + 15 & ~15u, dynamic_shared<char>()};
  const Slab<In> ins(slabs, in, first);
  const Slab<Residual> residuals(slabs, residual, first);
  const Slab<Out> outs(slabs, out, first);
  const Slab<Sums> all_sums(slabs, sums, first);
  await_staged();

  // A team past the last row repeats that one, into a part of the slabs that is not stored.
  const u32 source = Math<>::minimum(own, count - 1);
  const typename Rows::Position at = {first + source};
  auto tensors =
      row_tensors(own_part<LANES>(ins.row(source)), own_part<LANES>(residuals.row(source)),
                  own_part<LANES>(weight.row(at)), own_part<LANES>(bias.row(at)),
                  own_part<LANES>(outs.row(own)), own_part<LANES>(all_sums.row(own)), mean.row(at),
                  inverse_deviation.row(at));
  // The remainder changes nothing, but shows the compiler which elements need no test.
  const u32 further = ((width - member + LANES - 1) / LANES - SURE) % WARP;
  const Window<1, Columns> part = {columns, SURE + further};
  const Team team = {{LANES}};
  NoCluster peers(1);
  SharedRow<Held, Columns, decltype(tensors)> row = {
      team, peers, tensors, part, part, 0, 1, 0, own < count && member == 0};
  row.open();
  if constexpr (LANES > 1) row.first = shuffle(row.first, lane_id() - member);
  Formula::apply(row, eps);
  __syncthreads();
  outs.store(slabs);
  all_sums.store(slabs);
}
