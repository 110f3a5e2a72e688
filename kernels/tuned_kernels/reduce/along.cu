// Reduces each row, where a row's elements are neighbours in memory or nothing is.
//
// A team of 1 to many thousand threads strides through the row in packs of 16 bytes, and a thread
// has UNROLL loads in flight. A row that starts off alignment has its two ends read singly. Who
// combines what is fixed by the geometry, so every run gives the same bits.
#include "results.cuh"

// If `other` is given, the terms are products with it. Where blocks share a row, each leaves its
// state in `partials` for `merge_partials`. Unless the bounds ask for just one block, the compiler
// saves registers by waiting for each load in turn.
template <typename Reducer, typename Via, int PACK, int UNROLL, typename Rows, typename Columns,
          typename In, typename Other, typename Values, typename Indices>
__global__ void __launch_bounds__(1024, 1)
    reduce_along(Team team, Rows rows, Columns columns, In in, Other other, Values values,
                 Indices indices, Affine last, Partial<Reducer>* partials) {
  using Offset = typename Rows::Offset;
  using Value = typename Reducer::Value;
  using Element = typename In::Element;
  if (partials) take_turn();  // So that `merge_partials` is ready when this ends.
  const auto place = team.place<Offset>();
  const bool has_row = place.row < rows.count;
  const auto at = rows.unravel(has_row ? place.row : 0);
  auto row = in.row(at);
  auto other_row = other.row(at);
  if constexpr (PACK > 1) row.strides[0] = 1;  // Saves a multiplication.
  if constexpr (PACK > 1 && is_given<Other>) other_row.strides[0] = 1;
  const Offset width = has_row ? columns.count : 0;
  const Value centre = Reducer::IS_CENTRED && width
                           ? values_of<Value, Via>(row, load_pack<1>(row.data))[0]
                           : Value{};

  const auto state_at = [&](auto reducer, auto load, Offset column) {
    using Current = decltype(reducer);
    const auto values_in = [&](const auto& row) {
      return values_of<Value, Via>(row, load(row.address(columns.unravel(column))));
    };
    auto terms = values_in(row);
    if constexpr (is_rescaled<Current> && is_given<Other>) {
      return Current::of_products(terms, values_in(other_row));
    } else if constexpr (is_rescaled<Current>) {
      return Current::of(terms, centre);
    } else {
      if constexpr (is_given<Other>) {
        const auto factors = values_in(other_row);
#pragma unroll
        for (int i = 0; i < sizeof(terms) / sizeof(Value); ++i) terms[i] = terms[i] * factors[i];
      }
#pragma unroll
      for (Value& term : terms.items) term = Reducer::IS_CENTRED ? term - centre : term;
      return Reducer::of(terms, column, Offset(1));
    }
  };
  const auto load_many = [](const Element* from) { return load_pack<PACK>(from); };
  const auto load_one = [](const Element* from) { return load_pack<1>(from); };

  const Offset to_alignment = -reinterpret_cast<u64>(row.data) / sizeof(Element) % PACK;
  const Offset head = to_alignment < width ? to_alignment : width, packs = (width - head) / PACK;
  const auto gather = [&](auto reducer) {
    using Current = decltype(reducer);
    constexpr int LOADS =
        is_rescaled<Current> ? 1 : UNROLL;  // A rare path is to need few registers.
    auto state = Current::template identity<typename Current::State>();
#pragma unroll 1
    for (Offset first = place.member; first < packs; first += LOADS * place.members) {
      // A pack past the end is read as the first again and dropped, so that no load waits on a
      // branch.
      const auto is_inside = [&](int u) { return u == 0 || first + u * place.members < packs; };
      const auto states = unrolled<LOADS>([&](int u) {
        return state_at(reducer, load_many,
                        head + (first + is_inside(u) * u * place.members) * PACK);
      });
#pragma unroll
      for (int u = 0; u < LOADS; ++u) {
        const auto more = Current::combine(state, states[u]);
        state = is_inside(u) ? more : state;
      }
    }
#pragma unroll 1
    for (Offset end = place.member; end < width - packs * PACK; end += place.members) {
      const Offset column = end < head ? end : end + packs * PACK;
      state = Current::combine(state, state_at(reducer, load_one, column));
    }
    return state;
  };
  const auto deliver = [&](auto reducer, const auto& state) {
    if (team.blocks.value == 1) return finish<decltype(reducer)>(state, at, values, indices, last);
    leave(partials[u64(place.row) * team.blocks.value + place.block], state);
  };
  total_in_range<Reducer>(team, place, has_row, last, gather, deliver);
}
