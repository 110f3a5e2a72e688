// Finding the element that some indices name. Gathers and scatters see every tensor with the shape
// of the places. The indexed one has strides only where no index chooses, and each index adds a
// multiple of its own step.
#pragma once

#include "bounds.cuh"
#include "layout.cuh"
#include "streaming.cuh"

// The offset of a place whose index is out of range. No tensor reaches it.
template <typename Offset>
constexpr Offset NOWHERE = ~Offset(0);

// With WRAPS, a negative index counts from the end.
template <typename Index, bool WRAPS>
struct Lookup {
  using Position = typename Index::Position;

  Bounds bounds;
  i64 step;
  Index index;

  template <bool STREAM = false>
  INLINE i64 choice(const Position& position) const {
    const i64 given = Index::resolve(load_once<STREAM>(index.address(position)));
    return WRAPS && given < 0 ? given + bounds.size : given;
  }

  INLINE void report_if_bad(const Position& position) const {
    if (!bounds.contain(choice(position))) bounds.report(index.read(position));
  }
};

// How far into `tensor` the place at `position` lies, or NOWHERE. It has no branch, so the loads of
// several calls are in flight together.
template <bool STREAM, typename View, typename Offset, int RANK, typename... Lookups>
INLINE Offset locate(const View& tensor, const Array<Offset, RANK>& position,
                     const Lookups&... lookups) {
  Offset offset = 0;
  bool is_inside = true;
#pragma unroll
  for (int d = 0; d < RANK; ++d) offset += position[d] * tensor.strides[d];
  [[maybe_unused]] const auto follow = [&](const auto& lookup) {
    const i64 choice = lookup.template choice<STREAM>(position);
    is_inside &= lookup.bounds.contain(choice);
    offset += Offset(choice) * Offset(lookup.step);
  };
  (follow(lookups), ...);
  return is_inside ? offset : NOWHERE<Offset>;
}

// A thread's share of a flat grid: UNROLL positions, THREADS apart.
template <int THREADS, int UNROLL, typename Dims>
struct Share {
  using Offset = typename Dims::Offset;

  const Dims& shape;
  const Offset first = Offset(blockIdx.x) * (THREADS * UNROLL) + threadIdx.x;

  INLINE bool has(int u) const { return first + u * THREADS < shape.count; }

  // Past the end it is the last position again, which keeps loads free of branches.
  INLINE auto position(int u) const {
    return shape.unravel(has(u) ? first + u * THREADS : shape.count - 1);
  }

  // Reports the bad indices behind any of `offsets`. The search is kept out of the unrolled code.
  template <typename... Lookups>
  INLINE void report(const Array<Offset, UNROLL>& offsets, const Lookups&... lookups) const {
    bool is_lost = false;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) is_lost |= offsets[u] == NOWHERE<Offset>;
#pragma unroll 1
    for (int u = 0; is_lost && u < UNROLL; ++u) (lookups.report_if_bad(position(u)), ...);
  }
};
