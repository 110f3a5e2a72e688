// A product on Hopper's tensor cores, fed by TMA.
//
// The grid is persistent. In each block one thread keeps a ring of STAGES slices full, and runs on
// into the next tile while two warpgroups multiply and finish the last. Those either share a tile,
// which needs the fewest loads, or ALTERNATE between tiles, so that one's epilogue hides behind the
// other's multiplies. The BLOCKS of a cluster lie one above another, and each loads a part of `b`
// for all. TMA gives zeros beyond the depth, and drops stores beyond the
// result's. An operand that TMA cannot describe is gathered by the loading thread's warpgroup.
#include "feeds.cuh"
#include "order.cuh"
#include "shared.cuh"
#include "staging.cuh"

// A warpgroup keeps SLABS × 64 rows. `Mma` is generated, and has the instruction for one slab.
template <typename Mma, int SLABS, int STAGES, int BLOCKS, bool ALTERNATE, bool GATHERS>
struct Pipeline {
  static constexpr int ROWS = 64 * SLABS * (ALTERNATE ? 1 : 2), COLUMNS = Mma::COLUMNS,
                       DEPTH = Mma::DEPTH;
  static constexpr int B_ROWS = Mma::B_BY_DEPTH ? COLUMNS : (COLUMNS + 63) / 64 * 64;
  static constexpr u32 STAGE_BYTES = (ROWS + B_ROWS) * 128;
  using Slab = Array<float, COLUMNS / 2>;
  using Totals = Array<Slab, SLABS>;

  u32 memory;  // The stages, the staging buffers, and then the barriers.
  u32 stage = 0, phase = 0;

  INLINE void init(u32 each) const {
    full(each).init(1 + GATHERS * WARPGROUP);
    empty(each).init((ALTERNATE ? 4 : 8) * BLOCKS);
  }

  INLINE u32 staging(u32 warp) const {
    return memory + STAGES * STAGE_BYTES + warp * Staging::BYTES;
  }

  // `has_batch` is zero for an operand that is broadcast.
  template <typename Sizes, typename A, typename B>
  INLINE void load(const Tile<u32>& tile, const Sizes& sizes, const A& a, const B& b,
                   Array<u32, 2> has_batch) {
    using FromA = Feed<ROWS, Mma::A_BY_DEPTH, 1, A>;
    using FromB = Feed<B_ROWS, Mma::B_BY_DEPTH, BLOCKS, B>;
    const FromA from_a(a, tile.job.batch * has_batch[0], tile.row, sizes.m);
    const FromB from_b(b, tile.job.batch * has_batch[1], tile.column, sizes.n);
    for (u32 k = tile.begin; k < tile.end; k += DEPTH, advance(1)) {
      empty(stage).await(phase ^ 1);
      if (threadIdx.x == 0) full(stage).arrive_expecting(from_a.mapped_bytes + from_b.mapped_bytes);
      from_a.load(box_at(0), full(stage), k, tile.end);
      from_b.load(box_at(ROWS / 64), full(stage), k, tile.end);
      if constexpr (GATHERS) full(stage).arrive_after_copies();
    }
  }

  // Calls `on_started` a few slices in, and `on_last_issued` as soon as the tensor cores have all
  // their work.
  template <typename First, typename Last>
  INLINE void multiply(Totals& totals, u32 slices, u32 first_box, First on_started,
                       Last on_last_issued) {
    if constexpr (DEPTH == 128) {
      // Float8 is added up in some 14 bits, so each slice's sum moves on to real floats.
      totals = {};
      on_started();
      for (u32 slice = 0; slice < slices; ++slice, advance(1)) {
        await_slice();
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
          Array<Slab, 1> part;
          issue(part, first_box + slab, false);
          await_multiplies<0>();
          pin(part[0]);
          if (slab == SLABS - 1) release(stage);
#pragma unroll
          for (int i = 0; i < COLUMNS / 2; ++i) totals[slab][i] += part[0][i];
          pin(totals[slab]);
        }
      }
      on_last_issued();
    } else {
      define_registers(totals);
      u32 slice = 0, previous = 0;
      const auto go_on = [&](u32 end) {
#pragma unroll 1
        for (; slice < end; ++slice, previous = stage, advance(1)) {
          await_slice();
          issue(totals, first_box, slice > 0);
          await_multiplies<1>();
          if (slice > 0) release(previous);
        }
      };
      go_on(min(slices, 3u));
      on_started();
      go_on(slices);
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
  INLINE Barrier full(u32 each) const { return {staging(8) + 8 * each}; }
  INLINE Barrier empty(u32 each) const { return full(STAGES + each); }
  INLINE u32 box_at(u32 box) const { return memory + stage * STAGE_BYTES + box * BOX_BYTES; }

  INLINE void await_slice() const {
    full(stage).await(phase);
    if constexpr (GATHERS) show_to_copy_engine();
  }

  template <int COUNT>
  INLINE void issue(Array<Slab, COUNT>& totals, u32 first_box, bool adds) const {
    start_multiplies();
#pragma unroll
    for (int step = 0; step < STEPS_PER_BOX; ++step) {
#pragma unroll
      for (int slab = 0; slab < COUNT; ++slab) {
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

// `a` and `b` are each `Mapped` or an `Operand`. `Finish` is `Staged` or `Unstaged`, and `out`
// is a `TensorMap` or `Absent`. It may be a dependent launch.
template <typename Mma, int SLABS, int STAGES, int BLOCKS, bool ALTERNATE, typename Finish,
          typename A, typename B, typename Out, typename Sizes, typename Sink>
__global__ void __launch_bounds__(3 * WARPGROUP, 1)
    product_by_wgmma(const __grid_constant__ A a, const __grid_constant__ B b,
                     const __grid_constant__ Out out, Sizes sizes, Sink sink, TileOrder<u32> order,
                     Array<u32, 2> has_batch) {
  constexpr bool GATHERS = !is_mapped<A> || !is_mapped<B>;
  using Pipe = Pipeline<Mma, SLABS, STAGES, BLOCKS, ALTERNATE, GATHERS>;
  Pipe pipe = {u32(__cvta_generic_to_shared(dynamic_shared<char>())) + 1023 & ~1023u};
  const u32 first = blockIdx.x / BLOCKS, stride = gridDim.x / BLOCKS;
  const auto tile_at = [&](u32 number) {
    auto tile = order.template tile<BLOCKS * Pipe::ROWS, Pipe::COLUMNS>(number, sizes.k);
    tile.row += blockIdx.x % BLOCKS * Pipe::ROWS;
    return tile;
  };
  if (threadIdx.x == 0) {
    if constexpr (is_mapped<A>) a.prefetch(sizes.m % Pipe::ROWS && Mma::A_BY_DEPTH);
    if constexpr (is_mapped<B>) b.prefetch(sizes.n % (Pipe::COLUMNS / BLOCKS) && Mma::B_BY_DEPTH);
    if constexpr (is_given<Out>) out.prefetch();
  }
  if (threadIdx.x - WARP < STAGES) pipe.init(threadIdx.x - WARP);
  meet<BLOCKS>();
  take_turn();

  // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
  const u32 warp = shuffle(warp_id(), 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GATHERS ? 88 : 40));
    if (GATHERS || threadIdx.x == 0) {
      for (u32 number = first; number < order.count; number += stride)
        pipe.load(tile_at(number), sizes, a, b, has_batch);
    }
    if (GATHERS) asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GATHERS ? 208 : 232));
    // All blocks end their tiles at about the same time, and memory takes a while over that burst.
    // So the LATE parts, for which there is no buffer, are sent once the next tile is under way.
    constexpr bool STAGED = !same_type<Finish, Unstaged>;
    constexpr int PARTS = SLABS * ((Pipe::COLUMNS + 63) / 64),
                  LATE = STAGED && !ALTERNATE && PARTS > 2 ? PARTS - 2 : 0;
    const u32 group = warp / 4 - 1, top = (ALTERNATE ? 0 : group * SLABS * 64) + warp % 4 * 16;
    // Parts are 64 wide, so the last may overlap the one before it by half.
    const auto left_of = [](int part) { return min(part / SLABS * 64, Pipe::COLUMNS - 64); };
    const auto corner = [&](const Tile<u32>& tile, int part) -> Corner {
      return {tile.job.batch, tile.row + top + part % SLABS * 64, tile.column + left_of(part)};
    };
    const auto is_inside = [&](Corner at) { return at.row < sizes.m && at.column < sizes.n; };
    Staging staging(pipe.staging(warp - 4));
    Array<Pairs, PARTS> results;
    Tile<u32> last = {{}, sizes.m};
    const auto send = [&](const Pairs& pairs, Corner at) {
      if constexpr (is_given<Out>) {
        staging.send(pairs, out, at);
      } else if constexpr (STAGED) {
        staging.write<Finish::RUN>(pairs, sink.out, sizes, at);
      }
    };
    const auto send_late = [&] {
#pragma unroll
      for (int part = PARTS - LATE; part < PARTS; ++part) {
        if (is_inside(corner(last, part))) send(results[part], corner(last, part));
      }
    };

    for (u32 number = first, turn = 0; number < order.count; number += stride, ++turn) {
      const auto tile = tile_at(number);
      const u32 slices = (tile.end - tile.begin + Pipe::DEPTH - 1) / Pipe::DEPTH;
      if (ALTERNATE && turn % 2 != group) {
        pipe.advance(slices);
        continue;
      }
      Array<typename Finish::template Part<Sink, Sizes>, PARTS> parts;
      const auto on_started = [&] {
        send_late();
#pragma unroll
        for (int part = 0; part < PARTS; ++part) parts[part].fetch(sink, sizes, corner(tile, part));
      };
      const auto on_last_issued = [&] {
        if (ALTERNATE && number + stride < order.count)
          asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
#pragma unroll
        for (int part = 0; part < PARTS; ++part) parts[part].arrange(staging);
      };
      if (ALTERNATE) on_started();
      // Without turns, a group that ran ahead would mistake an earlier phase for its own.
      if (ALTERNATE && turn > 0) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
      typename Pipe::Totals totals;
      pipe.multiply(
          totals, slices, top / 64,
          [&] {
            if (!ALTERNATE) on_started();
          },
          on_last_issued);

#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const auto& slab = totals[part % SLABS];
        const Corner at = corner(tile, part);
        const int repeated = left_of(part) % 64 / 4;
        if constexpr (STAGED) {
          results[part] = {};
          if (!is_inside(at)) continue;
          results[part] = parts[part].results(sink, sizes, at, slab, left_of(part) / 8);
#pragma unroll
          for (int n = 0; n < repeated; ++n) results[part][n] = results[part - SLABS][8 + n];
          if (part < PARTS - LATE) send(results[part], at);
        } else if (is_inside(at)) {
#pragma unroll
          for (int n = repeated; n < 16; ++n) {
            sink.store(sizes, tile.job, at.row + lane_id() / 4 + n % 2 * 8,
                       at.column + lane_id() % 4 * 2 + n / 2 * 8,
                       pair_at(slab, n % 2, left_of(part) / 8 + n / 2));
          }
        }
      }
      last = tile;
    }
    send_late();
    if (is_given<Out> && lane_id() == 0) await_stores<0>();
  }
  if (BLOCKS > 1) meet<BLOCKS>();  // Another block may still arrive at this one's barriers.
}
