// out = Formula(in...) for an output whose rows are contiguous; dense operands are one long row.
// Each row is cut into packs at the output's own alignment boundaries, so every store is aligned
// whatever the offset and width. A thread takes UNROLL packs, THREADS apart, and works out one
// position per pack. Only packs at the ragged ends of a row go element by element.
#include "operands.cuh"

// `packs` has the output's dimensions, with dimension 0 counted in packs.
template <typename Formula, int PACK, int THREADS, int UNROLL, typename Dims, typename Out,
          typename... In>
__global__ void __launch_bounds__(THREADS)
    map_packed(Dims packs, typename Dims::Offset width, Out out, In... in) {
  using Offset = typename Dims::Offset;
  using Mapped = Map<Formula, Out, In...>;
  // A shifted load reaches up to a pack beyond its own elements.
  constexpr int MARGIN = ((In::ACCESS == Access::shifted) || ...) ? PACK : 0;

  const Offset first = Offset(blockIdx.x) * (THREADS * UNROLL) + threadIdx.x;
  // A pack that starts before its row wraps round to a column larger than any width.
  const auto locate = [&](int u) {
    auto position = packs.unravel(first + u * THREADS);
    position[0] *= PACK;
    position[0] -=
        reinterpret_cast<u64>(out.view.address(position)) / sizeof(*out.view.data) % PACK;
    return position;
  };

  const auto positions = unrolled<UNROLL>(locate);
  const Offset inner_columns = width < PACK + 2 * MARGIN ? 0 : width - (PACK + 2 * MARGIN - 1);
  bool all_inside = first + (UNROLL - 1) * THREADS < packs.count;
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) all_inside &= positions[u][0] - MARGIN < inner_columns;

  if (all_inside) {
    const auto results = unrolled<UNROLL>([&](int u) {
      return Mapped::template pack<PACK>(in.template pack<PACK>(positions[u])...);
    });
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) out.store(positions[u], results[u]);
    return;
  }

#pragma unroll 1
  for (int u = 0; u < UNROLL && first + u * THREADS < packs.count; ++u) {
    const auto start = locate(u);
    // Columns outside the row read column 0 instead, and are not stored.
    const auto nth = [&](int i) {
      auto position = start;
      position[0] = start[0] + i < width ? start[0] + i : 0;
      return position;
    };
    const auto results =
        unrolled<PACK>([&](int i) { return Mapped::element(in.element(nth(i))...); });
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (start[0] + i < width) out.store(nth(i), results[i]);
    }
  }
}
