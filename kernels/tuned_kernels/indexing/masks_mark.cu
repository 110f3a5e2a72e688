// The first pass over a mask: a bit for each element that is not zero, and each tile's count, which
// a scan then turns into its offset. A thread reads PACK elements at once, and the 32 / PACK lanes
// that share a word of bits put it together with shuffles.
#include "layout.cuh"
#include "masks_marks.cuh"
#include "packs.cuh"

// Elements are read as unsigned integers. `significant` leaves out the sign bits of floats.
template <typename Element>
INLINE bool is_set(Element element, u64 significant) {
  if constexpr (is_complex<Element>) {
    return (element.re | element.im) & significant;
  } else {
    return element & Element(significant);
  }
}

template <int THREADS, int PACK, typename Dims, typename Mask>
__global__ void __launch_bounds__(THREADS)
    mark_tiles(Dims shape, Mask mask, u64 significant, Marks marks) {
  using Offset = typename Dims::Offset;
  using Element = typename Mask::Element;
  constexpr u32 PER_ROUND = THREADS * PACK, ROUNDS = TILE / PER_ROUND;
  constexpr u32 UNROLL = ROUNDS < 8 ? ROUNDS : 8, LANES = 32 / PACK;

  const Offset start = Offset(blockIdx.x) * TILE;
  const auto load_whole = [&](Offset flat) {
    return load_pack<PACK>(mask.address(shape.unravel(flat)));
  };
  const auto load_guarded = [&](Offset flat) {
    const Element* first = mask.address(shape.unravel(flat));
    return unrolled<PACK>([&](int i) { return flat + i < shape.count ? first[i] : Element{}; });
  };

  u32 count = 0;
  const auto mark = [&](auto load) {
    for (u32 first = threadIdx.x * PACK; first < TILE; first += UNROLL * PER_ROUND) {
      const auto packs =
          unrolled<UNROLL>([&](int u) { return load(start + first + u * PER_ROUND); });
#pragma unroll
      for (u32 u = 0; u < UNROLL; ++u) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < PACK; ++i) bits |= u32(is_set(packs[u][i], significant)) << i;
        count += __popc(bits);
        const u32 word = PACK == 1 ? __ballot_sync(ALL_LANES, bits)
                                   : warp_reduce<Sum, LANES>(bits << first % 32);
        if (first % 32 == 0) marks.of_tile()[(first + u * PER_ROUND) / 32] = word;
      }
    }
  };
  if (start + TILE <= shape.count) {
    mark(load_whole);
  } else {
    mark(load_guarded);
  }

  count = block_reduce<Sum, THREADS>(count);
  if (threadIdx.x > 0) return;
  if (gridDim.x > 1) {
    marks.offsets()[blockIdx.x] = count;
  } else {  // One tile needs no scan.
    marks.offsets()[0] = 0;
    marks.offsets()[1] = count;
  }
}
