// A product on Hopper's tensor cores, fed by its copy engine.
//
// The grid is persistent. In each block one thread keeps a ring of STAGES slices full, and runs on
// into the next tile while two warpgroups multiply and finish the last. Those either share a tile,
// which needs the fewest loads, or ALTERNATE between tiles, so that one's epilogue hides behind the
// other's multiplies. The BLOCKS of a cluster lie one above another, and each loads a part of `b`
// for all. The copy engine gives zeros beyond an operand's edge, and drops stores beyond the
// result's.
#include "hopper.cuh"
#include "order.cuh"
#include "shared.cuh"

constexpr int STAGING_BYTES = 16 * 128;  // A warp has two such buffers.

// A warpgroup keeps SLABS × 64 rows. `Mma` is generated, and has the instruction for one slab.
template <typename Mma, int SLABS, int STAGES, int BLOCKS, bool ALTERNATE>
struct Pipeline {
  static constexpr int ROWS = 64 * SLABS * (ALTERNATE ? 1 : 2), COLUMNS = Mma::COLUMNS,
                       DEPTH = Mma::DEPTH;
  static constexpr u32 STAGE_BYTES = (ROWS + COLUMNS) / 64 * BOX_BYTES;
  using Totals = Array<Array<float, COLUMNS / 2>, SLABS>;

  u32 memory;  // The stages, the staging buffers, and then the barriers.
  u32 stage = 0, phase = 0;

  INLINE void init() const {
    for (u32 each = 0; each < STAGES; ++each) {
      full(each).init(1);
      empty(each).init((ALTERNATE ? 4 : 8) * BLOCKS);
    }
  }

  INLINE u32 staging(u32 buffer) const {
    return memory + STAGES * STAGE_BYTES + buffer * STAGING_BYTES;
  }

  // `has_batch` is zero for an operand that is broadcast.
  INLINE void load(const Tile<u32>& tile, const TensorMap& a, const TensorMap& b,
                   Array<u32, 2> has_batch) {
    for (u32 k = tile.begin; k < tile.end; k += DEPTH, advance(1)) {
      empty(stage).await(phase ^ 1);
      full(stage).arrive_expecting(STAGE_BYTES);
#pragma unroll
      for (int box = 0; box < ROWS / 64; ++box) {
        load_box<1, Mma::A_BY_DEPTH>(a, box, tile.row + 64 * box, k, tile.job.batch * has_batch[0]);
      }
#pragma unroll
      for (int box = 0; box < COLUMNS / 64; ++box) {
        if (box % BLOCKS != blockIdx.x % BLOCKS) continue;
        load_box<BLOCKS, Mma::B_BY_DEPTH>(b, ROWS / 64 + box, tile.column + 64 * box, k,
                                          tile.job.batch * has_batch[1]);
      }
    }
  }

  // Calls `on_last_issued` as soon as the tensor cores have all their work.
  template <typename Signal>
  INLINE void multiply(Totals& totals, u32 slices, u32 first_box, Signal on_last_issued) {
    if constexpr (DEPTH == 128) {
      // Float8 is added up in some 14 bits, so each slice's sum moves on to real floats.
      totals = {};
      for (u32 slice = 0; slice < slices; ++slice, advance(1)) {
        Totals parts;
        issue(parts, first_box, false);
        finish(parts, stage);
#pragma unroll
        for (int i = 0; i < SLABS * COLUMNS / 2; ++i)
          totals[i % SLABS][i / SLABS] += parts[i % SLABS][i / SLABS];
      }
      on_last_issued();
    } else {
      u32 previous = 0;
      for (u32 slice = 0; slice < slices; ++slice, previous = stage, advance(1)) {
        issue(totals, first_box, slice > 0);
        await_multiplies<1>();
        if (slice > 0) release(previous);
      }
      on_last_issued();
      finish(totals, previous);
    }
  }

  INLINE void advance(u32 slices) {
    stage += slices;
    phase ^= stage / STAGES & 1;
    stage %= STAGES;
  }

 private:
  INLINE Barrier full(u32 each) const { return {staging(16) + 8 * each}; }
  INLINE Barrier empty(u32 each) const { return full(STAGES + each); }
  INLINE u32 box_at(u32 box) const { return memory + stage * STAGE_BYTES + box * BOX_BYTES; }

  template <int COPIES, bool BY_DEPTH>
  INLINE void load_box(const TensorMap& map, u32 box, u32 row, u32 k, u32 matrix) const {
    map.load<COPIES>(box_at(box), full(stage).address, BY_DEPTH ? k : row, BY_DEPTH ? row : k,
                     matrix);
  }

  INLINE void issue(Totals& totals, u32 first_box, bool adds) const {
    full(stage).await(phase);
    start_multiplies();
#pragma unroll
    for (int step = 0; step < STEPS_PER_BOX; ++step) {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        Mma::multiply(totals[slab], describe<Mma::A_BY_DEPTH>(box_at(first_box + slab), step),
                      describe<Mma::B_BY_DEPTH>(box_at(ROWS / 64), step), adds || step > 0);
      }
    }
    commit_multiplies();
  }

  INLINE void finish(Totals& totals, u32 last) const {
    await_multiplies<0>();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin(totals[slab]);
    release(last);
  }

  INLINE void release(u32 each) const {
    if (BLOCKS == 1 && lane_id() == 0) empty(each).arrive();
    if (BLOCKS > 1 && lane_id() < BLOCKS) empty(each).arrive_in(lane_id());
  }
};

// A warp's 16 × 64 elements of two bytes, as whole words of their lines or as the pairs that lanes
// have totals of. Pair n is `pair_at(totals, n % 2, n / 2)`.
using Lines = Array<Word<16>, 4>;
using Pairs = Array<u32, 16>;

// A buffer from which the copy engine writes whole lines while the warp goes on.
struct Staging {
  u32 address;

  // The other buffer's store may still be under way.
  INLINE void await_free() const {
    if (lane_id() == 0) await_stores<1>();
    __syncwarp();
  }

  INLINE Pairs as_pairs(const Lines& lines) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_shared(at(4 * i + lane_id() / 8, lane_id() % 8), lines[i]);
    __syncwarp();
    Pairs pairs;
#pragma unroll
    for (int n = 0; n < 16; n += 4) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[n]), "=r"(pairs[n + 1]), "=r"(pairs[n + 2]), "=r"(pairs[n + 3])
                   : "r"(at(lane_id() % 16, n / 2 + lane_id() / 16))
                   : "memory");
    }
    __syncwarp();
    return pairs;
  }

  INLINE void send(const Pairs& pairs, const TensorMap& out, u32 row, u32 column,
                   u32 matrix) const {
#pragma unroll
    for (int n = 0; n < 16; n += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       at(lane_id() % 16, n / 2 + lane_id() / 16)),
                   "r"(pairs[n]), "r"(pairs[n + 1]), "r"(pairs[n + 2]), "r"(pairs[n + 3])
                   : "memory");
    }
    show_to_copy_engine();
    __syncwarp();
    if (lane_id() == 0) out.store(address, column, row, matrix);
  }

 private:
  INLINE u32 at(u32 line, u32 word) const { return address + line * 128 + (word ^ line % 8) * 16; }
};

template <typename Addend, typename Sizes>
INLINE Lines read_lines(const Addend& addend, const Sizes& sizes, u32 matrix,
                        Array<u32, 2> corner) {
  const u32 row = corner[0] + lane_id() / 8, column = corner[1] + lane_id() % 8 * 8;
  return unrolled<4>([&](int i) {
    return load_if<16>(row + 4 * i < sizes.m & column < sizes.n,
                       addend.address(matrix, row + 4 * i, column));
  });
}

// `out` is used only if STAGED. A warp that HOLDS the residual reads it before it multiplies.
template <typename Mma, int SLABS, int STAGES, int BLOCKS, bool ALTERNATE, bool STAGED, bool HOLDS,
          typename Sizes, typename Sink>
__global__ void __launch_bounds__(3 * WARPGROUP, 1)
    product_by_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                     const __grid_constant__ TensorMap out, Sizes sizes, Sink sink,
                     TileOrder<u32> order, Array<u32, 2> has_batch) {
  using Pipe = Pipeline<Mma, SLABS, STAGES, BLOCKS, ALTERNATE>;
  Pipe pipe = {u32(__cvta_generic_to_shared(dynamic_shared<char>())) + 1023 & ~1023u};
  const u32 first = blockIdx.x / BLOCKS, stride = gridDim.x / BLOCKS;
  const auto tile_at = [&](u32 number) {
    auto tile = order.template tile<BLOCKS * Pipe::ROWS, Pipe::COLUMNS>(number, sizes.k);
    tile.row += blockIdx.x % BLOCKS * Pipe::ROWS;
    return tile;
  };
  if (threadIdx.x == 0) {
    a.prefetch();
    b.prefetch();
    pipe.init();
  }
  meet<BLOCKS>();

  // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
  const u32 warp = shuffle(warp_id(), 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      for (u32 number = first; number < order.count; number += stride)
        pipe.load(tile_at(number), a, b, has_batch);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const u32 group = warp / 4 - 1, first_box = ALTERNATE ? 0 : group * SLABS;
    constexpr int PARTS = SLABS * Pipe::COLUMNS / 64;  // Of 16 × 64 results, for each warp.
    u32 turn = 0, stores = 0;
    for (u32 number = first; number < order.count; number += stride, ++turn) {
      const auto tile = tile_at(number);
      const u32 slices = (tile.end - tile.begin + Pipe::DEPTH - 1) / Pipe::DEPTH;
      if (ALTERNATE && turn % 2 != group) {
        pipe.advance(slices);
        continue;
      }
      const auto corner = [&](u32 part) -> Array<u32, 2> {
        return {{tile.row + (first_box + part % SLABS) * 64 + warp % 4 * 16,
                 tile.column + part / SLABS * 64}};
      };
#pragma unroll
      for (int part = 0; part < PARTS; part += 2) {
        const auto at = corner(part + lane_id() / 16 % PARTS);
        sink.template prefetch<!HOLDS>(tile.job.batch, min(at[0] + lane_id() % 16, sizes.m - 1),
                                       min(at[1], sizes.n - 1));
      }
      Array<Lines, PARTS> residual;
      if constexpr (HOLDS) {
        residual = unrolled<PARTS>([&](int part) {
          return read_lines(sink.residual, sizes, tile.job.batch, corner(part));
        });
      }
      // Without turns, a group that ran ahead would mistake an earlier phase for its own.
      if (ALTERNATE && turn > 0) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
      typename Pipe::Totals totals;
      pipe.multiply(totals, slices, first_box, [&] {
        if (ALTERNATE && number + stride < order.count)
          asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
      });

#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const int slab = part % SLABS, box = part / SLABS;
        const u32 top = corner(part)[0], left = corner(part)[1];
        const u32 row = top + lane_id() / 4, column = left + lane_id() % 4 * 2;
        if (top >= sizes.m || left >= sizes.n) continue;
        if constexpr (STAGED) {
          const Staging staging = {pipe.staging(2 * (warp - 4) + stores++ % 2)};
          const auto results = [&](int n, const auto& added) {
            return bit_cast<u32>(sink.results(tile.job.batch, min(row + n % 2 * 8, sizes.m - 1),
                                              min(column + n / 2 * 8, sizes.n - 2),
                                              pair_at(totals[slab], n % 2, 8 * box + n / 2),
                                              added));
          };
          Pairs pairs;
          if constexpr (HOLDS) {
            using Pair = Held<typename Sink::Element, 2>;
            staging.await_free();
            const Pairs added = staging.as_pairs(residual[part]);
            pairs = unrolled<16>([&](int n) { return results(n, bit_cast<Pair>(added[n])); });
          } else {
            pairs = unrolled<16>([&](int n) { return results(n, sink.residual); });
            staging.await_free();
          }
          staging.send(pairs, out, top, left, tile.job.batch);
        } else {
#pragma unroll
          for (int n = 0; n < 16; ++n) {
            sink.store(sizes, tile.job, row + n % 2 * 8, column + n / 2 * 8,
                       pair_at(totals[slab], n % 2, 8 * box + n / 2));
          }
        }
      }
    }
    if (STAGED && lane_id() == 0) await_stores<0>();
  }
  if (BLOCKS > 1) meet<BLOCKS>();  // Another block may still arrive at this one's barriers.
}
