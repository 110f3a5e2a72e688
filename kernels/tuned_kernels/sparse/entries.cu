// Turning a matrix into sorted keys with their values, and back.
//
// A thread has one entry or one row, and finds what it needs by bisection, so the work is even
// whatever the rows' lengths. Neighbours take nearly the same path, which keeps it in L1.
#include "collectives.cuh"
#include "matrix.cuh"

template <typename Pattern, typename Keys>
__global__ void list_keys(Pattern pattern, i64 column_bits, Keys keys) {
  const i64 entry = thread_number();
  const Place place = pattern.place(entry);
  if (entry < keys.size) keys[entry] = key_of(place.row, place.column, column_bits);
}

// `has_others` becomes 1 if some key is not above the one before it.
template <typename Keys, typename Marks, typename Tally>
__global__ void mark_rises(Keys keys, Marks marks, Tally has_others) {
  const i64 entry = thread_number();
  if (entry >= keys.size) return;
  const bool rises = entry == 0 || keys[entry] > keys[entry - 1];
  marks[entry] = {rises};
  if (!rises && !has_others[0]) has_others[0] = 1;
}

// With no `order` it is a copy.
template <typename Source, typename Order, typename Taken>
__global__ void take(Source source, Order order, Taken taken) {
  const i64 i = thread_number();
  if (i >= taken.size) return;
  if constexpr (is_given<Order>) {
    taken[i] = source[order[i]];
  } else {
    taken[i] = source[i];
  }
}

// Adds up each run of `values[order[i]]`. A thread does a short run, and its warp a long one.
template <typename Total, typename Values, typename Order, typename Starts, typename Sums>
__global__ void sum_runs(Values values, Order order, Starts starts, Sums sums) {
  const auto start_of = [&](i64 run) { return run < starts.size ? starts[run] : order.size; };
  const auto add = [&](Total total, i64 first, i64 end, i64 step) {
    for (i64 i = first; i < end; i += step) total = total + convert<Total>(values[order[i]]);
    return total;
  };
  const i64 run = thread_number(), begin = start_of(run), end = start_of(run + 1);
  const bool is_long = end - begin > WARP;
  Total total = begin < end ? convert<Total>(values[order[begin]]) : Total{};
  if (!is_long) total = add(total, begin + 1, end, 1);
  for (u32 waiting = __ballot_sync(ALL_LANES, is_long); waiting; waiting &= waiting - 1) {
    const u32 owner = __ffs(waiting) - 1;
    const Total own =
        add(Total{}, shuffle(begin, owner) + 1 + lane_id(), shuffle(end, owner), WARP);
    const Total rest = warp_reduce<Sum>(own);
    if (lane_id() == owner) total = total + rest;
  }
  if (run < sums.size) sums[run] = convert<typename Sums::Element>(total);
}

template <typename Keys, typename Pointers, typename Indices>
__global__ void compress(Keys keys, i64 column_bits, Pointers pointers, Indices indices) {
  const i64 i = thread_number();
  if (i < indices.size) indices[i] = column_in(keys[i], column_bits);
  if (i < pointers.size) {
    pointers[i] =
        partition_point<i64>(0, keys.size, [&](i64 e) { return row_in(keys[e], column_bits) < i; });
  }
}

template <typename Keys, typename Indices>
__global__ void list_coordinates(Keys keys, i64 column_bits, Indices indices) {
  const u64 entry = thread_number();
  if (entry >= keys.size) return;
  *indices.address({0, entry}) = row_in(keys[entry], column_bits);
  *indices.address({1, entry}) = column_in(keys[entry], column_bits);
}

// The elements of a dense matrix at the keys' places.
template <typename Keys, typename Dense, typename Values>
__global__ void pick(Keys keys, i64 column_bits, Dense dense, Values values) {
  const i64 entry = thread_number();
  if (entry >= keys.size) return;
  const u64 row = row_in(keys[entry], column_bits), column = column_in(keys[entry], column_bits);
  values[entry] = dense.read({row, column});
}
