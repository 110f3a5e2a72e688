// The small steps of QR: how small a pivot may be, and reading R out of the fronts.
#include "fronts.cuh"

// `rtol` times the length of each column, which a warp has. One that is not finite has no floor.
template <typename Pointers, typename Sources, typename Values, typename Factor, typename Floors>
__global__ void find_floors(Pointers pointers, Sources sources, Values values, Factor rtol,
                            Floors floors) {
  const i64 column = thread_number() / WARP;
  if (column >= floors.size) return;
  const i64 first = pointers[column] + lane_id(), end = pointers[column + 1];
  typename Floors::Element largest = 0, sum = 0;
  for (i64 i = first; i < end; i += WARP) largest = M::maximum(largest, extent(values[sources[i]]));
  const auto scale = unit_scale(warp_reduce<Largest>(largest));
  for (i64 i = first; i < end; i += WARP) sum += squared(values[sources[i]] * scale);
  sum = warp_reduce<Sum>(sum);
  if (lane_id() == 0) floors[column] = is_finite(sum) ? rtol * M::sqrt(sum) / scale : 0;
}

// Where a stored element lies in R, if it belongs to R.
template <typename Table, typename Columns>
INLINE Place place_of(const Table& table, const Columns& columns, i64 element) {
  Structure structure = {reinterpret_cast<const Front*>(table.data), nullptr, columns.data};
  const i64 count = table.size * sizeof(i64) / sizeof(Front);
  const auto has_begun = [&](i64 n) { return structure.fronts[n].stored_at <= element; };
  const Front& front = structure.fronts[partition_point<i64>(0, count, has_begun) - 1];
  const i64 at = element - front.stored_at, past = at - front.height * front.steps;
  const i64 i = past < 0 ? at % front.height : past % front.pivots;
  const i64 j = past < 0 ? at / front.height : front.steps + past / front.pivots;
  return {front.first_pivot + i, structure.column(front, j), i <= j && i < front.pivots};
}

template <typename Table, typename Columns, typename Values, typename Marks>
__global__ void mark_upper(Table table, Columns columns, Values stored, Marks marks) {
  const i64 i = thread_number();
  if (i >= stored.size) return;
  marks[i] = {stored[i] != typename Values::Element{} && place_of(table, columns, i).is_valid};
}

template <typename Table, typename Columns, typename Marked, typename Keys>
__global__ void list_upper(Table table, Columns columns, Marked marked, i64 column_bits,
                           Keys keys) {
  const i64 i = thread_number();
  if (i >= keys.size) return;
  const Place place = place_of(table, columns, marked[i]);
  keys[i] = key_of(place.row, place.column, column_bits);
}
