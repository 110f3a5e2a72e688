// Gathers within rows. A block copies one source row into shared memory in wide, coalesced reads,
// and serves up to `share` picks from there: a random read then costs a bank conflict and not a
// 32-byte sector. Dimension 0 runs along the picks.
#include "lookup.cuh"
#include "shared.cuh"

// `tiles` counts shares of a row's picks, then rows. The row is staged in `Chunk`s, which are wider
// than its elements only if it is contiguous.
template <int THREADS, int UNROLL, typename Chunk, typename Dims, typename Out, typename In,
          typename Index>
__global__ void __launch_bounds__(THREADS)
    gather_staged(Dims tiles, typename Dims::Offset picks, typename Dims::Offset share, Out out,
                  In in, Index lookup) {
  using Offset = typename Dims::Offset;
  using Element = typename In::Element;
  Chunk* const staged = dynamic_shared<Chunk>();

  const auto tile = tiles.unravel(blockIdx.x);
  const Offset begin = tile[0] * share, end = picks - begin < share ? picks : begin + share;
  const auto at = [&](Offset pick) {
    auto position = tile;
    position[0] = pick < end ? pick : end - 1;
    return position;
  };
  const auto read_choices = [&](Offset first) {
    return unrolled<UNROLL>([&](int u) { return lookup.choice(at(first + u * THREADS)); });
  };

  // The first indices travel while the row does.
  auto choices = read_choices(begin + threadIdx.x);
  const Chunk* row = reinterpret_cast<const Chunk*>(in.address(tile));
  const u32 chunks = lookup.bounds.size * sizeof(Element) / sizeof(Chunk);
#pragma unroll 4
  for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
    stage(staged + chunk, row + chunk * Offset(lookup.step));
  }
  await_staged();

  for (Offset first = begin + threadIdx.x; first < end; first += THREADS * UNROLL) {
    const auto current = choices;
    if (first + THREADS * UNROLL < end) choices = read_choices(first + THREADS * UNROLL);
    bool is_lost = false;
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const bool is_inside = lookup.bounds.contain(current[u]);
      Element item{};
      if (is_inside) item = reinterpret_cast<const Element*>(staged)[u32(current[u])];
      is_lost |= !is_inside;
      const Offset pick = first + u * THREADS;
      if (pick < end) *out.address(at(pick)) = Out::resolve(In::resolve(item));
    }
#pragma unroll 1
    for (int u = 0; is_lost && u < UNROLL; ++u) lookup.report_if_bad(at(first + u * THREADS));
  }
}
