// Reduces outer dimensions: neighbours in memory belong to neighbouring rows.
//
// A thread keeps PACK rows, whose elements in one column are a single access. Neighbouring threads
// take neighbouring packs, so a warp reads whole lines, and the rest of the block goes down the
// columns with UNROLL loads in flight in each thread.
#include "results.cuh"

// The arguments are those of `reduce_along`.
template <typename Reducer, typename Via, int PACK, int UNROLL, typename Rows, typename Columns,
          typename In, typename Other, typename Values, typename Indices>
__global__ void __launch_bounds__(PACK * sizeof(typename Reducer::State) > 32 ? 512 : 1024, 1)
    reduce_across(Team team, Rows rows, Columns columns, In in, Other, Values values,
                  Indices indices, Affine last, typename Reducer::State* partials) {
  using Offset = typename Rows::Offset;
  using Value = typename Reducer::Value;
  using Abreast = Each<Reducer, typename Reducer::State, PACK>;
  const auto place = team.place<Offset>();
  const Offset first_row = place.row * PACK, step = place.members;
  const bool has_rows = first_row < rows.count;
  auto at = rows.unravel(has_rows ? first_row : 0);
  const auto row = in.row(at);
  const Offset width = has_rows ? columns.count : 0;

  const auto load = [&](Offset column) {
    return values_of<Value, Via>(row, load_pack<PACK>(row.address(columns.unravel(column))));
  };
  const auto centres = Reducer::IS_CENTRED && width ? load(0) : decltype(load(0)){};
  const auto term = [&](const auto& pack, int i) {
    return Reducer::IS_CENTRED ? pack[i] - centres[i] : pack[i];
  };

  auto states = Abreast::template identity<typename Abreast::Totals>();
  Offset column = place.member;
#pragma unroll 1
  for (; column + (UNROLL - 1) * step < width; column += UNROLL * step) {
    const auto packs = unrolled<UNROLL>([&](int u) { return load(column + u * step); });
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      const auto terms = unrolled<UNROLL>([&](int u) { return term(packs[u], i); });
      states[i] = Reducer::combine(states[i], Reducer::of(terms, column, step));
    }
  }
#pragma unroll 2
  for (; column < width; column += step) {
    const auto pack = load(column);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      const Array<Value, 1> terms = {{term(pack, i)}};
      states[i] = Reducer::combine(states[i], Reducer::of(terms, column, step));
    }
  }

  states = team.total<Abreast, false>(states);
  if (!has_rows || !place.leads_block) return;
#pragma unroll
  for (int i = 0; i < PACK; ++i, ++at[0]) {
    if (team.blocks.value == 1) {
      finish<Reducer>(states[i], at, values, indices, last);
    } else {
      partials[u64(first_row + i) * team.blocks.value + place.block] = states[i];
    }
  }
}
