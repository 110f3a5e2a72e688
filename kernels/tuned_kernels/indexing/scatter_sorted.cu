// A scatter without atomics, whose result never depends on timing. The entries are sorted, stably,
// by the place that they name. One thread then combines all of a place's entries in their order,
// at full precision, and writes the place once.
//
// A position is a lane, in the dimensions that no index depends on, and an entry, in the others.
// `shape` has the lanes innermost. Long runs of one place are first combined in segments, in
// parallel, so that no thread's share is much longer than entries / SEGMENT.
#include "dependent_launch.cuh"
#include "scatter_totals.cuh"

// The entries in sorted order. A key counts `unit` items, and the key `lost` names no place.
template <typename Offset>
struct Sorted {
  const Offset *keys, *entries;
  Offset count, unit, lost;
  Divisor<Offset> lanes;

  INLINE bool continues(Offset n, Offset key) const { return n < count && keys[n] == key; }

  template <typename Partial, typename Source, typename Dims>
  INLINE Partial read(const Source& source, const Dims& shape, Offset lane, Offset n) const {
    return Partial::of(source.template item<true>(shape.unravel(entries[n] * lanes.value + lane)));
  }
};

// An entry's key is the offset of its place in the first lane, in units that divide all of them.
template <int THREADS, typename Dims, typename Target, typename... Lookups>
__global__ void __launch_bounds__(THREADS)
    make_keys(Dims entries, typename Dims::Offset* keys, typename Dims::Offset lost, Target target,
              Lookups... lookups) {
  take_turn();
  const Share<THREADS, 1, Dims> share{entries};
  if (!share.has(0)) return;
  const auto offset = locate<false>(target, share.position(0), lookups...);
  keys[share.first] = offset < lost ? offset : lost;
  share.report({{offset}}, lookups...);
}

// A thread takes one lane of one segment, if all of the segment names one place.
template <int SEGMENT, typename Partial, typename Dims, typename List, typename Source>
__global__ void combine_segments(Dims shape, List sorted, Partial* partials, Source source) {
  using Offset = typename Dims::Offset;
  take_turn();
  const Offset flat = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  const Offset segment = sorted.lanes.divide(flat), lane = flat - segment * sorted.lanes.value;
  const Offset first = segment * SEGMENT;
  if (segment >= sorted.count / SEGMENT) return;
  if (!sorted.continues(first + SEGMENT - 1, sorted.keys[first])) return;
  Partial total = sorted.template read<Partial>(source, shape, lane, first);
#pragma unroll 8
  for (int n = 1; n < SEGMENT; ++n)
    total.add(sorted.template read<Partial>(source, shape, lane, first + n));
  partials[flat] = total;
}

// There is a thread for each lane of each entry, and only those of a run's first entry go on.
// `own` is 1 if the place's old value counts, and else 0.
template <int SEGMENT, typename Partial, typename Dims, typename List, typename Source,
          typename Target>
__global__ void scatter_sorted(Dims shape, List sorted, const Partial* partials, Source source,
                               Target target, u32 own) {
  using Offset = typename Dims::Offset;
  take_turn();
  const Offset flat = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  if (flat >= shape.count) return;
  const Offset first = sorted.lanes.divide(flat), lane = flat - first * sorted.lanes.value;
  const Offset key = sorted.keys[first];
  if (key == sorted.lost || (first > 0 && sorted.keys[first - 1] == key)) return;

  Offset next = first;
  const auto take = [&] {
    if (next % SEGMENT == 0 && sorted.continues(next + SEGMENT - 1, key)) {
      next += SEGMENT;
      return partials[(next / SEGMENT - 1) * sorted.lanes.value + lane];
    }
    return sorted.template read<Partial>(source, shape, lane, next++);
  };
  auto& place = target.address(shape.unravel(lane))[key * sorted.unit];
  Partial total = own ? Partial::of(place) : take();
  while (sorted.continues(next, key)) total.add(take());
  place = total.result(i64(next - first) + own);
}
