// How a warp finishes its parts of a tile, which are 16 × 64 results of two bytes each.
//
// Results leave through two buffers in shared memory, from which TMA writes whole lines
// while the warp goes on. Addends are read early, in few wide loads, and wait in registers.
#pragma once

#include "hopper.cuh"
#include "sinks.cuh"

// A part, as whole words of its lines or as the pairs that lanes have totals of. Pair n is
// `pair_at(totals, n % 2, n / 2)`.
using Lines = Array<Word<16>, 4>;
using Pairs = Array<u32, 16>;

struct Corner {
  u32 matrix, row, column;
};

class Staging {
 public:
  static constexpr u32 BUFFER_BYTES = 16 * 128, BYTES = 2 * BUFFER_BYTES;

  INLINE explicit Staging(u32 address) : address(address) {}

  INLINE Pairs as_pairs(const Lines& lines) const {
    await_free();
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
    return pairs;
  }

  INLINE void send(const Pairs& pairs, const TensorMap& out, Corner to) {
    await_free();
    put(pairs);
    show_to_copy_engine();
    __syncwarp();
    if (lane_id() == 0) out.store(at(0, 0), to.column, to.row, to.matrix);
    buffer ^= BUFFER_BYTES;
  }

  // For rows that TMA cannot write. Lanes store neighbours in one row, RUN elements each.
  template <int RUN, typename Out, typename Sizes>
  INLINE void write(const Pairs& pairs, const Out& out, const Sizes& sizes, Corner to) const {
    __syncwarp();
    put(pairs);
    __syncwarp();
    const u32 own = lane_id() * RUN;
    auto* const start = out.data + (out.batch(to.matrix) + to.column + own);
#pragma unroll 1
    for (u32 half = 0; half < 16; half += 8) {
      const auto runs = unrolled<16 / RUN>([&](int n) {
        const u32 column = own + n / 8 * WARP;
        return load_shared<2 * RUN>(at(n % 8, column / 8) + half * 128 + column % 8 * 2);
      });
#pragma unroll
      for (int n = 0; n < 16 / RUN; ++n) {
        const u32 row = to.row + half + n % 8, right = n / 8 * WARP;
        store_if(row < sizes.m & to.column + own + right < sizes.n, start + out.rows(row) + right,
                 runs[n]);
      }
    }
  }

 private:
  INLINE void put(const Pairs& pairs) const {
#pragma unroll
    for (int n = 0; n < 16; n += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       at(lane_id() % 16, n / 2 + lane_id() / 16)),
                   "r"(pairs[n]), "r"(pairs[n + 1]), "r"(pairs[n + 2]), "r"(pairs[n + 3])
                   : "memory");
    }
  }

  template <int BYTES>
  static INLINE Word<BYTES> load_shared(u32 from) {
    Word<BYTES> word;
    if constexpr (BYTES == 2) {
      asm volatile("ld.shared.u16 %0, [%1];" : "=h"(word.bits) : "r"(from) : "memory");
    } else {
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word.parts[0]) : "r"(from) : "memory");
    }
    return word;
  }

  // The other buffer's store may still be under way.
  static INLINE void await_free() {
    if (lane_id() == 0) await_stores<1>();
    __syncwarp();
  }

  INLINE u32 at(u32 line, u32 word) const {
    return address + buffer + line * 128 + (word ^ line % 8) * 16;
  }

  u32 address, buffer = 0;
};

// How an addend is read: when it is needed, or early as one row that serves all or as a matrix.
enum class Reading { late, row, matrix };

template <Reading READING, typename Source>
class Addend {
 public:
  template <typename Sizes>
  INLINE void fetch(const Source& source, const Sizes& sizes, Corner at) {
    if constexpr (READING == Reading::row) {
      const u32 column = at.column + 2 * lane_id();
      own = bit_cast<u32>(load_if<4>(column < sizes.n, source.address(at.matrix, 0u, column)));
    } else if constexpr (READING == Reading::matrix) {
      const u32 row = at.row + lane_id() / 8, column = at.column + lane_id() % 8 * 8;
      lines = unrolled<4>([&](int i) {
        return load_if<16>(row + 4 * i < sizes.m & column < sizes.n,
                           source.address(at.matrix, row + 4 * i, column));
      });
    } else if constexpr (is_given<Source>) {
      const u64 from = __cvta_generic_to_global(source.address(
          at.matrix, min(at.row + lane_id() % 16, sizes.m - 1), min(at.column, sizes.n - 1)));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
    }
  }

  INLINE void arrange(const Staging& staging) {
    if constexpr (READING == Reading::matrix) pairs = staging.as_pairs(lines);
  }

  // What stands for `source` at each pair.
  INLINE auto at_pairs(const Source& source) const {
    if constexpr (READING == Reading::late) {
      return unrolled<16>([&](int) { return source; });
    } else if constexpr (READING == Reading::row) {
      const auto row = unrolled<8>([&](int j) { return shuffle(own, 4 * j + lane_id() % 4); });
      return unrolled<16>(
          [&](int n) { return bit_cast<Held<typename Source::Element, 2>>(row[n / 2]); });
    } else {
      return bit_cast<Array<Held<typename Source::Element, 2>, 16>>(pairs);
    }
  }

 private:
  u32 own;
  Lines lines;
  Pairs pairs;
};

// A part's way through an `Epilogue`. The steps are taken in this order. RUN results, 1 or 2, are
// one aligned access, and with 1 the addends are read late.
template <int RUN_, Reading BIAS, Reading RESIDUAL>
struct Staged {
  static constexpr int RUN = RUN_;

  template <typename Sink, typename Sizes>
  struct Part {
    Addend<BIAS, decltype(Sink::bias)> bias;
    Addend<RESIDUAL, decltype(Sink::residual)> residual;

    INLINE void fetch(const Sink& sink, const Sizes& sizes, Corner at) {
      bias.fetch(sink.bias, sizes, at);
      residual.fetch(sink.residual, sizes, at);
    }

    INLINE void arrange(const Staging& staging) {
      bias.arrange(staging);
      residual.arrange(staging);
    }

    // A place beyond the edge reads as the last one inside, and its result is dropped.
    template <typename Totals>
    INLINE Pairs results(const Sink& sink, const Sizes& sizes, Corner at, const Totals& totals,
                         int eighth) const {
      const u32 row = at.row + lane_id() / 4, column = at.column + lane_id() % 4 * 2;
      const auto biases = bias.at_pairs(sink.bias);
      const auto residuals = residual.at_pairs(sink.residual);
      return unrolled<16>([&](int n) {
        const auto pair = pair_at(totals, n % 2, eighth + n / 2);
        return bit_cast<u32>(unrolled<2 / RUN>([&](int first) {
          return sink.results(at.matrix, min(row + n % 2 * 8, sizes.m - 1),
                              min(column + n / 2 * 8 + first, sizes.n - RUN),
                              unrolled<RUN>([&](int i) { return pair[first + i]; }), biases[n],
                              residuals[n]);
        }));
      });
    }
  };
};

// Results that the threads store themselves.
struct Unstaged {
  template <typename Sink, typename Sizes>
  struct Part {
    INLINE void fetch(const Sink&, const Sizes&, Corner) {}
    INLINE void arrange(const Staging&) {}
  };
};
