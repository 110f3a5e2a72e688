// A 2:4 matrix times a dense one on Hopper's sparse tensor cores, fed by TMA.
//
// The grid is persistent. One thread keeps a ring of STAGES slices full, and two warpgroups
// multiply SLABS × 64 rows each. A slice is 128 deep, so a row's values in it fill one swizzled
// line. The BLOCKS of a cluster lie one above another, and each loads a part of the dense matrix
// for all.
#include "../products/hopper.cuh"
#include "collectives.cuh"
#include "pruned.cuh"
#include "shared.cuh"

constexpr int THREADS = 3 * WARPGROUP, SLICE_DEPTH = 2 * PATCH_DEPTH;

// The four lanes that share a row trade their pairs of 32 columns, so that each writes 16 bytes.
template <typename T>
INLINE void store_eights(T* out, const PrunedSizes& sizes, u32 row, u32 column,
                         Array<u32, 4> pairs) {
  pairs = transposed_in_fours(pairs);
  column += lane_id() % 4 * 8;
  if (row >= sizes.rows || column >= sizes.columns) return;
  store_pack(reinterpret_cast<u32*>(out + u64(row) * sizes.columns + column), pairs);
}

// `Mma` is generated, and has the instruction for one slab.
template <typename Mma, int SLABS, int STAGES, int BLOCKS, typename T>
__global__ void __launch_bounds__(THREADS, 1)
    multiply_by_wgmma(const __grid_constant__ TensorMap values,
                      const __grid_constant__ TensorMap other, const u32* positions, T* out,
                      PrunedSizes sizes) {
  constexpr int ROWS = 128 * SLABS, COLUMNS = Mma::COLUMNS;
  constexpr int DOWN = ROWS / 64, ACROSS = COLUMNS / 64, BOXES = DOWN + 2 * ACROSS;
  const u32 memory = u32(__cvta_generic_to_shared(dynamic_shared<char>())) + 1023 & ~1023u;
  const auto box_at = [&](u32 stage, u32 box) {
    return memory + (stage * BOXES + box) * BOX_BYTES;
  };
  const auto full = [&](u32 stage) { return Barrier{box_at(STAGES, 0) + 8 * stage}; };
  const auto empty = [&](u32 stage) { return full(STAGES + stage); };
  u32 stage = 0, phase = 0;
  const auto advance = [&] {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  };
  const auto for_each_tile = [&](auto visit) {
    for (u32 n = blockIdx.x / BLOCKS; n < sizes.down * sizes.across; n += gridDim.x / BLOCKS) {
      const auto tile = sizes.tile(n);
      visit((tile[0] * BLOCKS + blockIdx.x % BLOCKS) * ROWS, tile[1] * COLUMNS);
    }
  };
  if (threadIdx.x == 0) {
    values.prefetch();
    other.prefetch();
    for (u32 each = 0; each < STAGES; ++each) {
      full(each).init(1);
      empty(each).init(8 * BLOCKS);
    }
  }
  meet<BLOCKS>();

  // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
  const u32 warp = shuffle(warp_id(), 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const auto load = [&](u32 first_row, u32 first_column) {
      for (u32 k = 0; k < sizes.depth; k += SLICE_DEPTH, advance()) {
        empty(stage).await(phase ^ 1);
        full(stage).arrive_expecting(BOXES * BOX_BYTES);
#pragma unroll
        for (int box = 0; box < DOWN; ++box) {
          values.load<1>(box_at(stage, box), full(stage).address, k / 2, first_row + 64 * box, 0);
        }
#pragma unroll
        for (int box = 0; box < 2 * ACROSS; ++box) {
          if (box % BLOCKS != blockIdx.x % BLOCKS) continue;
          const u32 depth = k + box / ACROSS * 64, column = first_column + box % ACROSS * 64;
          other.load<BLOCKS>(box_at(stage, DOWN + box), full(stage).address,
                             Mma::BY_DEPTH ? depth : column, Mma::BY_DEPTH ? column : depth, 0);
        }
      }
    };
    if (threadIdx.x == 0) for_each_tile(load);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const u32 first_box = (warp / 4 - 1) * SLABS;
    for_each_tile([&](u32 first_row, u32 first_column) {
      const u32 top = first_row + first_box * 64 + warp % 4 * 16;
      const auto fetch = [&](u32 k) {
        return unrolled<2 * SLABS>([&](int n) {
          const u32* word = sizes.word(positions, top + n / 2 * 64, k + n % 2 * PATCH_DEPTH);
          return word ? *word : PADDING_WORD;
        });
      };
      Array<Array<float, COLUMNS / 2>, SLABS> totals;
      define_registers(totals);
      auto next = fetch(0);
      for (u32 k = 0; k < sizes.depth; k += SLICE_DEPTH, advance()) {
        auto words = next;
#pragma unroll
        for (int n = 0; n < 2 * SLABS; ++n) asm volatile("" : "+r"(words[n])::"memory");
        next = fetch(k + SLICE_DEPTH);
        full(stage).await(phase);
        start_multiplies();
#pragma unroll
        for (int n = 0; n < STEPS_PER_BOX * SLABS; ++n) {
          const int step = n / SLABS, slab = n % SLABS;
          const u64 a = describe<true>(box_at(stage, first_box + slab), step);
          const u64 b =
              describe<Mma::BY_DEPTH>(box_at(stage, DOWN + step / 2 * ACROSS), step % 2 * 2);
          const u32 word = words[2 * slab + step / 2], adds = k > 0 || step > 0;
          if (step % 2 == 0) Mma::template multiply<0>(totals[slab], a, b, word, adds);
          if (step % 2 == 1) Mma::template multiply<1>(totals[slab], a, b, word, adds);
        }
        commit_multiplies();
        // The instructions read their positions from registers until they are through. Meanwhile
        // the other warpgroup keeps the tensor cores busy.
        await_multiplies<0>();
        if (BLOCKS == 1 && lane_id() == 0) empty(stage).arrive();
        if (BLOCKS > 1 && lane_id() < BLOCKS) empty(stage).arrive_in(lane_id());
      }

#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        pin(totals[slab]);
#pragma unroll
        for (int n = 0; n < COLUMNS / 16; ++n) {
          const int lower = n % 2, part = n / 2;
          const auto pairs = unrolled<4>([&](int j) {
            const int first = 16 * part + 4 * j + 2 * lower;
            return bit_cast<u32>(
                unrolled<2>([&](int e) { return convert<T>(totals[slab][first + e]); }));
          });
          store_eights(out, sizes, top + 64 * slab + 8 * lower + lane_id() / 4,
                       first_column + 32 * part, pairs);
        }
      }
    });
  }
  if (BLOCKS > 1) meet<BLOCKS>();  // Another block may still arrive at this one's barriers.
}
