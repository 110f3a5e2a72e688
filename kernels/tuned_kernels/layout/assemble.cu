// out[position] = rule(position), where a rule says which source element or which value belongs at
// a position: see `sources.cuh` and `remaps.cuh`.
//
// The output is cut into packs of 16 bytes in its own memory order, rows notwithstanding, so every
// store is whole and aligned however short or odd the rows are. A thread takes UNROLL packs,
// THREADS apart. It asks the rule for a pack in one piece, which costs one position and one load.
// Only a pack that crosses the end of a row, or a seam in the rule, is put together by elements.
#include "remaps.cuh"

#ifdef __CUDA_ARCH__
// A rule's tables are indexed at run time, which would otherwise copy them to local memory.
#define READ_IN_PLACE __grid_constant__
#else
#define READ_IN_PLACE
#endif

// Fills the part of `out` that has this `shape` and starts `origin` elements in. PACK is 1 where
// that part has gaps within packs, or is misaligned.
template <int PACK, int THREADS, int UNROLL, typename Dims, typename Out, typename Rule>
__global__ void __launch_bounds__(THREADS)
    assemble(Dims shape, typename Dims::Offset origin, Out out, const READ_IN_PLACE Rule rule) {
  using Offset = typename Dims::Offset;
  using Element = typename Out::Element;
  using Stored = Word<PACK * sizeof(Element)>;

  const Offset first = (Offset(blockIdx.x) * (THREADS * UNROLL) + threadIdx.x) * PACK;
  const auto start = [&](int u) { return first + u * (THREADS * PACK); };
  const auto element = [&](Offset flat) {
    return Out::resolve(bit_cast<Element>(rule.element(shape.unravel(flat))));
  };
  const auto address = [&](Offset flat) { return out.address(shape.unravel(flat)) + origin; };

  const auto packs = unrolled<UNROLL>([&](int u) {
    Stored pack{};
    if (start(u) + PACK > shape.count) return pack;
    if constexpr (PACK > 1 && same_type<Element, typename Rule::Value>) {
      const auto position = shape.unravel(start(u));
      if (position[0] + PACK <= shape.sizes[0].value && rule.pack(position, pack)) return pack;
    }
    return bit_cast<Stored>(unrolled<PACK>([&](int i) { return element(start(u) + i); }));
  });

#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (start(u) + PACK <= shape.count) *reinterpret_cast<Stored*>(address(start(u))) = packs[u];
  }
  if constexpr (PACK > 1) {
    const Offset left_over = shape.count / PACK * PACK + threadIdx.x;
    if (blockIdx.x == 0 && left_over < shape.count) *address(left_over) = element(left_over);
  }
}
