// Reduces each row, where a row's elements are neighbours in memory or nothing is.
//
// A team of 1 to many thousand threads strides through the row in packs of 16 bytes, and a thread
// has UNROLL loads in flight. A row that starts off alignment has its two ends read singly. Who
// combines what is fixed by the geometry, so every run gives the same bits.
#include "results.cuh"

// If `other` is given, the terms are products with it. Where blocks share a row, each leaves its
// state in `partials` for `merge_partials`.
template <typename Reducer, typename Via, int PACK, int UNROLL, typename Rows, typename Columns,
          typename In, typename Other, typename Values, typename Indices>
__global__ void __launch_bounds__(1024)
    reduce_along(Team team, Rows rows, Columns columns, In in, Other other, Values values,
                 Indices indices, Affine last, typename Reducer::State* partials) {
  using Offset = typename Rows::Offset;
  using Value = typename Reducer::Value;
  using Element = typename In::Element;
  const auto place = team.place<Offset>();
  const bool has_row = place.row < rows.count;
  const auto at = rows.unravel(has_row ? place.row : 0);
  const auto row = in.row(at);
  const auto other_row = other.row(at);
  const Offset width = has_row ? columns.count : 0;
  const Value centre =
      Reducer::IS_CENTRED && width ? value_of<Value, Via>(row, *row.data) : Value{};

  auto state = Reducer::template identity<typename Reducer::State>();
  const auto term = [&](Element element, Element factor) {
    const Value value = value_of<Value, Via>(row, element);
    if constexpr (is_given<Other>) return value * value_of<Value, Via>(other_row, factor);
    return Reducer::IS_CENTRED ? value - centre : value;
  };
  const auto address = [&](Offset column) { return row.address(columns.unravel(column)); };
  const auto factor_address = [&](Offset column) {
    if constexpr (is_given<Other>) return other_row.address(columns.unravel(column));
    return address(column);
  };

  const Offset to_alignment = -reinterpret_cast<u64>(row.data) / sizeof(Element) % PACK;
  const Offset head = to_alignment < width ? to_alignment : width, packs = (width - head) / PACK;
#pragma unroll 1
  for (Offset first = place.member; first < packs; first += UNROLL * place.members) {
    const auto is_inside = [&](int u) { return u == 0 || first + u * place.members < packs; };
    const auto column = [&](int u) { return head + (first + u * place.members) * PACK; };
    const auto load = [&](auto from) {
      return unrolled<UNROLL>(
          [&](int u) { return load_pack<PACK>(from(column(is_inside(u) * u))); });
    };
    const auto elements = load(address),
               factors = is_given<Other> ? load(factor_address) : elements;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const auto terms = unrolled<PACK>([&](int i) { return term(elements[u][i], factors[u][i]); });
      const auto more = Reducer::combine(state, Reducer::of(terms, column(u), Offset(1)));
      state = is_inside(u) ? more : state;
    }
  }
#pragma unroll 1
  for (Offset end = place.member; end < width - packs * PACK; end += place.members) {
    const Offset column = end < head ? end : end + packs * PACK;
    const Array<Value, 1> terms = {{term(*address(column), *factor_address(column))}};
    state = Reducer::combine(state, Reducer::of(terms, column, Offset(1)));
  }

  state = team.total<Reducer, false>(state);
  if (!has_row || !place.leads_block) return;
  if (team.blocks.value == 1) return finish<Reducer>(state, at, values, indices, last);
  partials[u64(place.row) * team.blocks.value + place.block] = state;
}
