// Reduces outer dimensions: neighbours in memory belong to neighbouring rows.
//
// A thread keeps PACK rows, whose elements in one column are a single access. Neighbouring threads
// take neighbouring packs, so a warp reads whole lines, and the rest of the block goes down the
// columns with UNROLL loads in flight in each thread.
//
// Packs that lie off alignment are SHIFTED out of the two aligned words that they straddle. Only in
// the first column and the last could those reach outside the tensor, so these two are read singly.
#include "results.cuh"

constexpr int LAST_LOADS = 3;  // In flight, among the columns that the unrolled loop leaves.

// The arguments are those of `reduce_along`.
template <typename Reducer, typename Via, int PACK, int UNROLL, bool SHIFTED, typename Rows,
          typename Columns, typename In, typename Other, typename Values, typename Indices>
__global__ void __launch_bounds__(PACK * sizeof(typename Reducer::State) > 32 ? 512 : 1024, 1)
    reduce_across(Team team, Rows rows, Columns columns, In in, Other, Values values,
                  Indices indices, Affine last, Partial<Reducer>* partials) {
  using Offset = typename Rows::Offset;
  using Value = typename Reducer::Value;
  using Abreast = Each<Reducer, typename Reducer::State, PACK>;
  if (partials) take_turn();  // So that `merge_partials` is ready when this ends.
  const auto place = team.place<Offset>();
  const Offset step = place.members;
  Offset first_row = place.row * PACK, repeated = 0;
  if constexpr (SHIFTED) {  // The last pack of a run of neighbours overlaps the one before it.
    const Offset run = rows.sizes[0].value, packs = (run + PACK - 1) / PACK;
    const Offset start = place.row % packs * PACK;
    repeated = start + PACK > run ? start + PACK - run : 0;
    first_row = place.row / packs * run + start - repeated;
  }
  const bool has_rows = first_row < rows.count;
  const auto at = rows.unravel(has_rows ? first_row : 0);
  const auto row = in.row(at);
  const Offset end = has_rows ? columns.count - SHIFTED : 0;

  const auto load = [&](Offset column) {
    const auto* from = row.address(columns.unravel(column));
    return values_of<Value, Via>(row,
                                 SHIFTED ? load_shifted_pack<PACK>(from) : load_pack<PACK>(from));
  };
  const auto load_outermost = [&](Offset column) {
    if constexpr (!SHIFTED) return load(column);
    const auto* from = row.address(columns.unravel(column));
    return values_of<Value, Via>(row, unrolled<PACK>([&](int i) { return from[i]; }));
  };
  const auto centres = Reducer::IS_CENTRED && end ? load_outermost(0) : decltype(load(0)){};
  const auto term = [&](const auto& pack, int i) {
    return Reducer::IS_CENTRED ? pack[i] - centres[i] : pack[i];
  };

  auto states = Abreast::template identity<typename Abreast::Totals>();
  const auto take = [&](const auto& pack, Offset column, bool counts) {
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      const Array<Value, 1> terms = {{term(pack, i)}};
      const auto more = Reducer::combine(states[i], Reducer::of(terms, column, step));
      states[i] = counts ? more : states[i];
    }
  };
  Offset column = place.member + SHIFTED;
#pragma unroll 1
  for (; column + (UNROLL - 1) * step < end; column += UNROLL * step) {
    const auto packs = unrolled<UNROLL>([&](int u) { return load(column + u * step); });
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      const auto terms = unrolled<UNROLL>([&](int u) { return term(packs[u], i); });
      states[i] = Reducer::combine(states[i], Reducer::of(terms, column, step));
    }
  }
#pragma unroll 1
  for (; column < end; column += LAST_LOADS * step) {
    // A column past the end is read as the first again and dropped, so that no load waits.
    const auto is_inside = [&](int u) { return u == 0 || column + u * step < end; };
    const auto packs =
        unrolled<LAST_LOADS>([&](int u) { return load(column + is_inside(u) * u * step); });
#pragma unroll
    for (int u = 0; u < LAST_LOADS; ++u) take(packs[u], column + u * step, is_inside(u));
  }
  const auto for_outermost = [&](auto visit) {
#pragma unroll 1
    for (Offset side = step - 1 - place.member; SHIFTED && has_rows && side < 2; side += step) {
      visit(side * end);
    }
  };
  for_outermost([&](Offset column) { take(load_outermost(column), column, true); });

  states = team.total<Abreast, false>(states);
  const auto deliver = [&](auto reducer, const auto& state, int i) {
    auto own = at;
    own[0] += i;
    if (team.blocks.value == 1) return finish<decltype(reducer)>(state, own, values, indices, last);
    leave(partials[u64(first_row + i) * team.blocks.value + place.block], state);
  };
  u32 doubts = 0;  // A bit for each row.
  if (has_rows && place.leads_block) {
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (i < repeated) continue;
      if (is_in_doubt<Reducer>(states[i], last)) {
        doubts |= 1 << i;
      } else {
        deliver(Reducer{}, states[i], i);
      }
    }
  }

  // Rows are read again one at a time, which takes few registers.
  if constexpr (is_guarded<Reducer>) {
    using Again = Rescaled<Reducer>;
    if (!any_in(team, doubts)) return;
#pragma unroll 1
    for (int i = 0; i < PACK; ++i) {
      if (!any_in(team, doubts >> i & 1)) continue;
      const auto element = [&](Offset column) {
        return values_of<Value, Via>(row, load_pack<1>(row.address(columns.unravel(column)) + i));
      };
      const Value centre = Reducer::IS_CENTRED && end ? element(0)[0] : Value{};
      auto state = Again::template identity<typename Again::State>();
      const auto take_again = [&](Offset column) {
        state = Again::combine(state, Again::of(element(column), centre));
      };
#pragma unroll 2
      for (column = place.member + SHIFTED; column < end; column += step) take_again(column);
      for_outermost(take_again);
      state = team.total<Again, false>(state);
      if (doubts >> i & 1) deliver(Again{}, state, i);
    }
  }
}
