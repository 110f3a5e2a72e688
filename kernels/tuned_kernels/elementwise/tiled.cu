// out = Formula(in...) where some inputs are transposed: contiguous along dimension 1 (y), while
// the output is contiguous along dimension 0 (x). A block takes a TILE_X by TILE_Y tile. Every
// operand is read in packs along its own contiguous dimension, and the transposed ones are turned
// in shared memory. The width and the height are multiples of PACK.
#include "operands.cuh"

template <int PACK, int THREADS, int TILE_X, int TILE_Y>
struct Tiling {
  static constexpr int PACKS_X = TILE_X / PACK, PACKS_Y = TILE_Y / PACK;
  static constexpr int PER_THREAD = TILE_X * TILE_Y / (PACK * THREADS);

  struct Spot {
    u32 x, y;
  };

  // Where this thread's nth pack starts. Neighbouring threads take neighbouring packs.
  template <bool ALONG_Y>
  static INLINE Spot spot(int nth) {
    const u32 pack = nth * THREADS + threadIdx.x;
    if constexpr (ALONG_Y) return {pack / PACKS_Y, pack % PACKS_Y * PACK};
    return {pack % PACKS_X * PACK, pack / PACKS_X};
  }

  // A warp reads columns that lie PACK apart. The XOR spreads them over the banks.
  static INLINE u32 swizzle(u32 x, u32 y) { return x * TILE_Y + (y ^ (x / PACK % PACKS_Y * PACK)); }

  template <typename T>
  using Share = Array<Array<T, PACK>, PER_THREAD>;

  // Exchanges the block's packs along y for packs along x.
  template <bool TRANSPOSED, typename T>
  static INLINE Share<T> along_x(const Share<T>& packs) {
    if constexpr (TRANSPOSED) {
      alignas(16) __shared__ T shared_tile[TILE_X * TILE_Y];
#pragma unroll
      for (int n = 0; n < PER_THREAD; ++n) {
        const Spot from = spot<true>(n);
        store_pack(&shared_tile[swizzle(from.x, from.y)], packs[n]);
      }
      __syncthreads();
      const auto turned = unrolled<PER_THREAD>([&](int n) {
        const Spot to = spot<false>(n);
        return unrolled<PACK>([&](int i) { return shared_tile[swizzle(to.x + i, to.y)]; });
      });
      __syncthreads();  // The next input of this type uses the same tile.
      return turned;
    } else {
      return packs;
    }
  }
};

// `tiles` has the output's dimensions, with the first two counted in tiles.
template <typename Formula, int PACK, int THREADS, int TILE_X, int TILE_Y, typename Dims,
          typename Out, typename... In>
__global__ void __launch_bounds__(THREADS)
    map_tiled(Dims tiles, typename Dims::Offset width, typename Dims::Offset height, Out out,
              In... in) {
  using Tile = Tiling<PACK, THREADS, TILE_X, TILE_Y>;
  const auto tile = tiles.unravel(blockIdx.x);
  const auto locate = [&](typename Tile::Spot spot) {
    auto position = tile;
    position[0] = tile[0] * TILE_X + spot.x;
    position[1] = tile[1] * TILE_Y + spot.y;
    return position;
  };
  const auto inside = [&](const auto& position) {
    return position[0] < width && position[1] < height;
  };

  // Packs that overhang the tensor read the tile's first pack instead, and are not stored.
  const auto fetch = [&](auto input) {
    return unrolled<Tile::PER_THREAD>([&](int n) {
      const auto spot = Tile::template spot<decltype(input)::ACCESS == Access::transposed>(n);
      const bool exists = inside(locate(spot));
      return input.template pack<PACK>(locate({exists ? spot.x : 0, exists ? spot.y : 0}));
    });
  };
  const auto store = [&](const auto&... shares) {
#pragma unroll
    for (int n = 0; n < Tile::PER_THREAD; ++n) {
      const auto position = locate(Tile::template spot<false>(n));
      const auto results = Map<Formula, Out, In...>::template pack<PACK>(shares[n]...);
      if (inside(position)) out.store(position, results);
    }
  };
  const auto turn_and_store = [&](const auto&... shares) {
    store(
        Tile::template along_x<In::ACCESS == Access::transposed, typename In::Element>(shares)...);
  };
  turn_and_store(fetch(in)...);
}
