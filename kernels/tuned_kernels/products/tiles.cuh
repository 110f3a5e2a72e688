// A block's walk along the depth of one tile, for operands of any layout.
//
// While a `Core` multiplies one slice from shared memory, the next is on its way into registers.
// There are two buffers, so a slice takes one barrier. A core with the registers for it READS_AHEAD
// by a step, across that barrier too, so it has work at hand when it passes.
#pragma once

#include "order.cuh"
#include "shared.cuh"

// A slice of an operand in shared memory. A gap after each line spreads the lines over the banks.
template <typename T_, int ROWS_, int DEPTH_, bool BY_DEPTH_, int GAP>
struct alignas(16) Shelf {
  using T = T_;
  static constexpr int ROWS = ROWS_, DEPTH = DEPTH_;
  static constexpr bool BY_DEPTH = BY_DEPTH_;

  T lines[BY_DEPTH ? ROWS : DEPTH][(BY_DEPTH ? DEPTH : ROWS) + GAP];

  INLINE T* at(u32 row, u32 k) { return BY_DEPTH ? &lines[row][k] : &lines[k][row]; }
};

// A thread's part in moving slices of `Source` to a shelf. Neighbouring lanes take neighbours in
// memory. A thread's packs form a grid, so each row's and each depth's place is worked out once.
template <int THREADS, typename Shelf, typename Source>
class Loader {
 public:
  using Offset = typename Source::Offset;

  // Rows past the end repeat the first. Their results are dropped.
  INLINE Loader(const Source& source, Offset batch, Offset first, Offset end) : source(source) {
#pragma unroll
    for (int i = 0; i < ROW_STEPS; ++i) {
      const Offset row = first + row_at(i);
      rows[i] = source.row(batch, row < end ? row : 0);
    }
  }

  // Depths from `end` on are zero.
  INLINE void fetch(Offset first, Offset end) {
#pragma unroll
    for (int j = 0; j < DEPTH_STEPS; ++j) {
      const Offset k = first + depth_at(j);
      const auto depth = source.depth(k);
#pragma unroll
      for (int i = 0; i < ROW_STEPS; ++i) {
        held[i][j] = source.template read<PACK>(rows[i], depth, k < end && has(i, j));
      }
    }
  }

  INLINE void put(Shelf& shelf) const {
    using T = typename Shelf::T;
    constexpr int RUN = Shelf::BY_DEPTH != BY_DEPTH ? 1 : least(PACK, 16 / sizeof(T));
#pragma unroll
    for (int step = 0; step < ROW_STEPS * DEPTH_STEPS; ++step) {
      const int i = step % ROW_STEPS, j = step / ROW_STEPS;
      if (!has(i, j)) continue;
      const auto values = Source::template values<T>(held[i][j]);
#pragma unroll
      for (int n = 0; n < PACK; n += RUN) {
        T* const to = shelf.at(row_at(i) + n * !BY_DEPTH, depth_at(j) + n * BY_DEPTH);
        store_pack(to, unrolled<RUN>([&](int e) { return values[n + e]; }));
      }
    }
  }

  // Both steps in one, through no register, for a shelf that lies as the source does. `copy_word`
  // takes whether a word is wanted or zeros, and where it goes and comes from.
  template <typename Copy>
  INLINE void copy(Shelf& shelf, Offset first, Offset end, Copy copy_word) const {
    using Pack = Word<PACK * sizeof(typename Source::Element)>;
#pragma unroll
    for (int j = 0; j < DEPTH_STEPS; ++j) {
      const Offset k = first + depth_at(j);
      const auto depth = source.depth(k < end ? k : 0);
#pragma unroll
      for (int i = 0; i < ROW_STEPS; ++i) {
        if (!has(i, j)) continue;
        const auto* from = source.elements.data + (rows[i].offset + depth.offset);
        copy_word(k < end, reinterpret_cast<Pack*>(shelf.at(row_at(i), depth_at(j))),
                  reinterpret_cast<const Pack*>(from));
      }
    }
  }

 private:
  static constexpr int least(int a, int b) { return a < b ? a : b; }

  static constexpr bool BY_DEPTH = Source::BY_DEPTH;
  static constexpr int INNER = BY_DEPTH ? Shelf::DEPTH : Shelf::ROWS,
                       OUTER = Shelf::ROWS * Shelf::DEPTH / INNER;
  static constexpr int PACK = least(Source::PACK, INNER), LANES = least(INNER / PACK, WARP),
                       LINES = THREADS / LANES;
  static constexpr int INNER_STEPS = INNER / PACK / LANES,
                       OUTER_STEPS = (OUTER + LINES - 1) / LINES;
  static constexpr int ROW_STEPS = BY_DEPTH ? OUTER_STEPS : INNER_STEPS,
                       DEPTH_STEPS = BY_DEPTH ? INNER_STEPS : OUTER_STEPS;

  static INLINE u32 inner_at(int step) { return (threadIdx.x % LANES + step * LANES) * PACK; }
  static INLINE u32 outer_at(int step) { return threadIdx.x / LANES + step * LINES; }
  static INLINE u32 row_at(int step) { return BY_DEPTH ? outer_at(step) : inner_at(step); }
  static INLINE u32 depth_at(int step) { return BY_DEPTH ? inner_at(step) : outer_at(step); }
  static INLINE bool has(int i, int j) {
    return OUTER % LINES == 0 || outer_at(BY_DEPTH ? i : j) < OUTER;
  }

  const Source& source;
  Spot<Offset> rows[ROW_STEPS];
  Word<PACK * sizeof(typename Source::Element)> held[ROW_STEPS][DEPTH_STEPS];
};

// A `Core` names its shelves `A` and `B`, can `read` the factors of a STEP along the depth and
// `add` their terms to a thread's totals, and hands those to the sink.
template <typename Core, typename Sizes, typename A, typename B, typename Sink, typename Order>
INLINE void multiply_tile(Core& core, const Sizes& sizes, const A& a, const B& b, const Sink& sink,
                          const Order& order) {
  constexpr int ROWS = Core::A::ROWS, COLUMNS = Core::B::ROWS, DEPTH = Core::A::DEPTH;
  struct Buffer {
    typename Core::A a;
    typename Core::B b;
  };
  ready_merge(sink);
  const auto tile = order.template tile<ROWS, COLUMNS>(blockIdx.x, sizes.k);
  if (!sink.wants(tile.row, tile.column + COLUMNS)) return;
  Loader<Core::THREADS, typename Core::A, A> from_a(a, tile.job.batch, tile.row, sizes.m);
  Loader<Core::THREADS, typename Core::B, B> from_b(b, tile.job.batch, tile.column, sizes.n);
  const auto fetch = [&](auto first) {
    from_a.fetch(first, tile.end);
    from_b.fetch(first, tile.end);
  };
  // The loads start before the barrier, or the compiler would put them off to save registers.
  const auto put_and_fetch = [&](u32 turn, auto next) {
    Buffer* const shared = dynamic_shared<Buffer>() + turn;
    from_a.put(shared->a);
    from_b.put(shared->b);
    fetch(next);
    __syncthreads();
    return shared;
  };

  auto k = tile.begin;
  u32 turn = 0;
  fetch(k);
  Buffer* shared = put_and_fetch(turn, k + DEPTH);
  auto factors = core.read(shared->a, shared->b, 0);
#pragma unroll 1
  for (; k + DEPTH <= tile.end; k += DEPTH) {
#pragma unroll
    for (int ahead = Core::STEP; ahead <= DEPTH; ahead += Core::STEP) {
      if constexpr (!Core::READS_AHEAD) core.add(factors);
      if (ahead == DEPTH) shared = put_and_fetch(turn ^= 1, k + 2 * DEPTH);
      const auto next = core.read(shared->a, shared->b, ahead % DEPTH);
      if constexpr (Core::READS_AHEAD) core.add(factors);
      factors = next;
    }
  }
  // The zeros beyond the end would not be neutral in every ring.
#pragma unroll 1
  for (u32 rest = 0; k + rest < tile.end; rest += Core::STEP)
    core.add(core.read(shared->a, shared->b, rest));
  core.finish([&](u32 row, u32 column, const auto& totals) {
    sink.store(sizes, tile.job, tile.row + row, tile.column + column, totals);
  });
}
