// Orders whole slices of a tensor as a dictionary would, and finds where equal ones begin. LANES
// threads compare two slices, and stop at the first difference.
#include "collectives.cuh"
#include "rows.cuh"

template <int LANES, typename Key, typename Along, typename In>
struct Slices {
  using Offset = typename Along::Offset;
  using Row = typename In::Row;

  const Along& elements;
  const In& in;

  // The keys at the first place where `differ` holds of them. Without one, two equal keys.
  template <typename Differ>
  INLINE Array<Key, 2> first_difference(Offset first, Offset second, Differ differ) const {
    const Row one = in.row({first}), other = in.row({second});
    for (Offset start = 0; start < elements.count; start += LANES) {
      const Offset at = start + threadIdx.x % LANES;
      Array<Key, 2> keys = {};
      if (at < elements.count) {
        const auto position = elements.unravel(at);
        keys = {convert<Key>(one.read(position)), convert<Key>(other.read(position))};
      }
      const bool differs = differ(keys[0], keys[1]);
      if constexpr (LANES == 1) {
        if (differs) return keys;
      } else if (const u32 lanes = __ballot_sync(ALL_LANES, differs)) {
        return shuffle(keys, __ffs(lanes) - 1);
      }
    }
    return {};
  }

  // NaN is last, and for the order's sake is like any other NaN.
  INLINE bool precedes(Offset first, Offset second) const {
    const auto less = [](Key a, Key b) { return a < b || (a == a && b != b); };
    const auto keys =
        first_difference(first, second, [&](Key a, Key b) { return less(a, b) || less(b, a); });
    return less(keys[0], keys[1]);
  }

  INLINE bool are_equal(Offset first, Offset second) const {
    const auto keys = first_difference(first, second, [](Key a, Key b) { return a != b; });
    return keys[0] == keys[1];
  }
};

// One pass of a stable merge sort of the slices' numbers. Each finds its place in the merged pair
// of runs by searching the other run. Runs of one are in their first order, and `from` is not read.
template <int THREADS, int LANES, typename Key, typename Along, typename In>
__global__ void __launch_bounds__(THREADS)
    merge_runs(Along elements, In in, u64 count, u64 run, const i64* from, i64* to) {
  const u64 place = (u64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  if (place >= count) return;
  const Slices<LANES, Key, Along, In> slices = {elements, in};
  const auto slice_at = [&](u64 at) -> u64 { return run == 1 ? at : from[at]; };
  const u64 own = slice_at(place), other_run = (place & -run) ^ run;
  const bool is_later = place & run;

  u64 low = other_run, high = other_run + run < count ? other_run + run : count;
  while (low < high) {
    const u64 middle = (low + high) / 2, other = slice_at(middle);
    if (is_later ? !slices.precedes(own, other) : slices.precedes(other, own)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (threadIdx.x % LANES == 0) to[(place & ~run) + low - other_run] = own;
}

// Marks each place in `order`, or in the tensor itself, where a run of equal slices begins. One
// more mark closes the last run.
template <int THREADS, int LANES, typename Key, typename Along, typename In, typename Order>
__global__ void __launch_bounds__(THREADS)
    mark_runs(Along elements, In in, Order order, u64 count, bool* marks) {
  const u64 place = (u64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  if (place > count) return;
  const Slices<LANES, Key, Along, In> slices = {elements, in};
  const auto slice_at = [&](u64 at) -> u64 {
    if constexpr (is_given<Order>) at = order[at];
    return at;
  };
  const bool begins =
      place == 0 || place == count || !slices.are_equal(slice_at(place - 1), slice_at(place));
  if (threadIdx.x % LANES == 0) marks[place] = begins;
}

// All that `unique` returns for a short vector, in one block. `order` says where each of the
// `sorted` elements came from. `inverse` and `counts` may each be null.
template <int THREADS, typename Key, typename Element>
__global__ void __launch_bounds__(THREADS)
    list_distinct(u32 count, const Element* sorted, const i64* order, Element* distinct, i64* total,
                  i64* inverse, i64* counts) {
  const auto is_border = [&](u32 place) {
    return place == 0 || place == count ||
           convert<Key>(sorted[place - 1]) != convert<Key>(sorted[place]);
  };
  u32 found = 0;
  for (u32 start = 0; start < count; start += THREADS) {
    const u32 place = start + threadIdx.x;
    const bool begins = place < count && is_border(place);
    const auto runs = block_scan<Sum, THREADS>(u32(begins));
    const u32 run = found + runs.before + begins - 1;
    found += runs.total;
    if (begins) distinct[run] = sorted[place];
    if (begins && counts) counts[run] = -i64(place);
    __syncthreads();
    if (inverse && place < count) inverse[order[place]] = run;
    if (counts && place < count && is_border(place + 1)) counts[run] += place + 1;
  }
  if (threadIdx.x == 0) *total = found;
}
