// What the scan kernels share: their operations, and how the tiles of a row find their start.
#pragma once

#include "chain.cuh"
#include "dependent_launch.cuh"
#include "guarded.cuh"
#include "packs.cuh"
#include "rows.cuh"
#include "shared.cuh"
#include "vote.cuh"

// Narrower packs pass through registers. A thread loads several before it stores one, or each load
// would wait for the one before.
template <typename T, int PACK = 1>
constexpr bool is_staged_at_once = PACK * sizeof(T) >= 4;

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
    return In::Row::resolve(convert<Source>(plain(Op::template identity<T>())));
  }

  // As in PyTorch, an element is rounded to the result's type before it counts.
  static INLINE T value(Source stored) {
    const Result rounded = convert<Result>(In::Row::resolve(stored));
    if constexpr (is_scaled<T>) {
      return split(convert<typename T::Mantissa>(rounded), decltype(T::exponent)(0));
    } else {
      return convert<T>(rounded);
    }
  }

  // Takes `running` past one element, and returns what is stored in that element's place.
  static INLINE Result advance(T& running, Source stored, bool exclusive) {
    return result(step(running, value(stored), exclusive));
  }

  // The same for both scans of a `GuardedSum`.
  static INLINE Result advance(T& running, T& shrunk, Source stored, bool exclusive) {
    return result(Op::settled(step(running, value(stored), exclusive),
                              step(shrunk, Op::shrunk(value(stored)), exclusive)));
  }

 private:
  static INLINE T step(T& running, T value, bool exclusive) {
    const T earlier = running;
    running = Op::combine(running, value);
    return exclusive ? earlier : running;
  }

  static INLINE auto plain(T total) {
    if constexpr (is_scaled<T>) {
      return joined(total);
    } else {
      return total;
    }
  }

  static INLINE Result result(T total) { return Out::Row::resolve(convert<Result>(plain(total))); }
};

// The work is `strands` independent sequences of `tiles`. With no workspace, a block walks along
// a whole strand. With one, it takes a single tile. `tiling.py` makes this.
struct Tiling {
  u64* workspace;  // A ticket counter, and then the cells of every chain.
  u32 strands, tiles, links, radix;
};

// A block's way through its tiles, and the total that it carries from one to the next. `Op` is
// `Single`, or that for each element of a pack.
template <typename Op, typename T, typename Single = Op>
struct Relay {
  static constexpr bool IS_GUARDED = is_guarded_sum<Single>;

  const Tiling& tiling;
  u32 strand = blockIdx.x, tile = 0, end = tiling.tiles;
  T carried = Op::template identity<T>(), carried_shrunk = carried;

  // Strands take turns, which puts the most time between a tile and the one that waits for it.
  INLINE explicit Relay(const Tiling& tiling) : tiling(tiling) {
    if (!tiling.workspace) return;
    take_turn();  // The launch before this one clears the workspace.
    const u32 ticket = draw_ticket(reinterpret_cast<u32*>(tiling.workspace));
    strand = ticket % tiling.strands;
    tile = ticket / tiling.strands;
    end = tile + 1;
  }

  // Each of `radix` lanes passes the total of a part of the tile, and gets that of all before it.
  // `chain` numbers the sequence of totals that they belong to.
  INLINE T before_part(T part, u32 chain) {
    if constexpr (IS_GUARDED) carried_shrunk = Single::resumed(carried, carried_shrunk);
    return pass(part, carried, [&](T own) { return totals(chain, 0).total_before(tile, own); });
  }

  // The same for the second scan of a `GuardedSum`. Tiles that take no part in it leave no mark.
  INLINE T before_shrunk_part(T part, u32 chain) {
    return pass(part, carried_shrunk, [&](T own) {
      const auto shrunk = totals(chain, 1);
      return shrunk.total_before(tile, own, [&](u32 link, const auto&) {
        const T plain = totals(chain, 0).await(link);
        return Single::resumed(plain, Single::is_marked(plain) ? shrunk.await(link) : plain);
      });
    });
  }

  // A barrier after `before_part`. It tells the block whether the tile needs a second scan.
  INLINE bool meet() const {
    if constexpr (IS_GUARDED) return any_in_block(Single::is_marked(carried));
    __syncthreads();
    return false;
  }

 private:
  template <typename LookBack>
  INLINE T pass(T part, T& carry, LookBack look_back) const {
    const auto parts = scan_lanes<Op>(part, tiling.radix);
    const T before = tiling.workspace ? look_back(parts.total) : carry;
    carry = Op::combine(before, parts.total);
    return Op::combine(before, parts.before);
  }

  INLINE Chain<Op, T> totals(u32 chain, int scan) const {
    const u64 number = u64(chain) * (1 + IS_GUARDED) + scan;
    u64* cells = tiling.workspace + 1 + number * tiling.links * Chain<Op, T>::PARTS;
    return {cells, tiling.tiles, tiling.links, tiling.radix};
  }
};
