// The two ends of a reduction: from stored elements to terms, and from a state to stored results.
#pragma once

#include "dependent_launch.cuh"
#include "packs.cuh"
#include "rescue.cuh"
#include "rows.cuh"

// As in PyTorch, an element is rounded to `Via`, the `dtype` that was asked for, before it counts.
template <typename Value, typename Via, typename Row, int N>
INLINE Array<Value, N> values_of(const Row&, const Array<typename Row::Element, N>& stored) {
  return widened<Value>(unrolled<N>([&](int i) { return convert<Via>(Row::resolve(stored[i])); }));
}

template <typename Tensor, typename Position, typename T>
INLINE void store_result(const Tensor& tensor, const Position& at, T result) {
  const auto row = tensor.row(at);
  *row.data = row.resolve(convert<typename Tensor::Element>(result));
}

// Either of `values` and `indices` may be `Absent`.
template <typename Reducer, typename Position, typename Values, typename Indices>
INLINE void finish(const typename Reducer::State& state, const Position& at, const Values& values,
                   const Indices& indices, Affine last) {
  if constexpr (is_given<Values>) store_result(values, at, Reducer::result(state, last));
  if constexpr (is_given<Indices>) store_result(indices, at, state.column);
}

// The second launch, where several blocks shared each row and left `count` states for it. Atomics
// would save the launch, and lose the fixed order.
template <typename Reducer, typename Rows, typename Values, typename Indices>
__global__ void __launch_bounds__(1024)
    merge_partials(Team team, Rows rows, Values values, Indices indices, Affine last,
                   const Partial<Reducer>* partials, u32 count) {
  take_turn();
  const auto place = team.place<typename Rows::Offset>();
  const bool has_row = place.row < rows.count;
  const auto gather = [&](auto reducer) {
    using Current = decltype(reducer);
    auto state = Current::template identity<typename Current::State>();
#pragma unroll(is_rescaled<Current> ? 1 : 4)
    for (u32 i = place.member; i < (has_row ? count : 0); i += place.members) {
      state = Current::combine(state, resumed<Current>(partials[u64(place.row) * count + i]));
    }
    return state;
  };
  const auto deliver = [&](auto reducer, const auto& state) {
    finish<decltype(reducer)>(state, rows.unravel(place.row), values, indices, last);
  };
  total_in_range<Reducer>(team, place, has_row, last, gather, deliver);
}
