// What the scan kernels share: their operations, and how the tiles of a row find their start.
#pragma once

#include "chain.cuh"
#include "packs.cuh"
#include "rows.cuh"
#include "shared.cuh"

template <int PACK, typename T>
INLINE void stage_pack(T* shared, const T* global) {
  using Pack = Word<PACK * sizeof(T)>;
  stage(reinterpret_cast<Pack*>(shared), reinterpret_cast<const Pack*>(global));
}

// A scan of `In` tensors into `Out` ones, which accumulates in T.
template <typename Op, typename T, typename In, typename Out>
struct Terms {
  using Source = typename In::Element;
  using Result = typename Out::Element;

  // What to hold in place of an element that lies outside its row.
  static INLINE Source padding() {
    return In::Row::resolve(convert<Source>(Op::template identity<T>()));
  }

  // As in PyTorch, an element is rounded to the result's type before it counts.
  static INLINE T value(Source stored) {
    return convert<T>(convert<Result>(In::Row::resolve(stored)));
  }

  // Takes `running` past one element, and returns what is stored in that element's place.
  static INLINE Result advance(T& running, Source stored, bool exclusive) {
    const T earlier = running;
    running = Op::combine(running, value(stored));
    return Out::Row::resolve(convert<Result>(exclusive ? earlier : running));
  }
};

// The work is `strands` independent sequences of `tiles`. With no workspace, a block walks along
// a whole strand. With one, it takes a single tile. `tiling.py` makes this.
struct Tiling {
  u64* workspace;  // A ticket counter, and then the cells of every chain.
  u32 strands, tiles, links, radix;
};

// A block's way through its tiles, and the total that it carries from one to the next.
template <typename Op, typename T>
struct Relay {
  const Tiling& tiling;
  u32 strand = blockIdx.x, tile = 0, end = tiling.tiles;
  T carried = Op::template identity<T>();

  // Strands take turns, which puts the most time between a tile and the one that waits for it.
  INLINE explicit Relay(const Tiling& tiling) : tiling(tiling) {
    if (!tiling.workspace) return;
    const u32 ticket = draw_ticket(reinterpret_cast<u32*>(tiling.workspace));
    strand = ticket % tiling.strands;
    tile = ticket / tiling.strands;
    end = tile + 1;
  }

  // Each of `radix` lanes passes the total of a part of the tile, and gets that of all before it.
  // `chain` numbers the sequence of totals that they belong to.
  INLINE T before_part(T part, u32 chain) {
    const auto parts = scan_lanes<Op>(part, tiling.radix);
    T before = carried;
    if (tiling.workspace) {
      u64* cells = tiling.workspace + 1 + u64(chain) * tiling.links * Chain<Op, T>::PARTS;
      const Chain<Op, T> totals = {cells, tiling.tiles, tiling.links, tiling.radix};
      before = totals.total_before(tile, parts.total);
    }
    carried = Op::combine(before, parts.total);
    return Op::combine(before, parts.before);
  }
};
