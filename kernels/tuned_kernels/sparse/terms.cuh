// The terms of a sparse matrix times a dense one, and the teams of lanes that add them up.
#pragma once

#include "../indexing/streaming.cuh"
#include "collectives.cuh"
#include "matrix.cuh"

// A thread works on PACK neighbouring columns. With no dense matrix, its elements are all ones.
// STREAM lets the caches drop the sparse matrix first, which leaves them to the dense one.
template <typename Total_, int PACK_, bool STREAM, typename Rows, typename Values, typename Dense>
struct Factors {
  using Total = Total_;
  static constexpr int PACK = PACK_;
  using Totals = Array<Total, PACK>;

  Rows rows;
  Values values;
  Dense dense;

  // Those of entries `first`, `first + step` and so on, and zeros from `end` on. All N indices are
  // loaded before any is used, and then all N elements, so two latencies cover them all.
  template <int N>
  INLINE Array<Totals, N> terms(i64 first, i64 step, i64 end, i64 column) const {
    using Value = typename Values::Element;
    const auto indices = unrolled<N>([&](int i) {
      return first + i * step < end ? load_once<STREAM>(&rows.indices[first + i * step]) : 0;
    });
    const auto weights = unrolled<N>([&](int i) {
      return first + i * step < end ? load_once<STREAM>(&values[first + i * step]) : Value{};
    });
    i64 refused = 0;
    bool has_refused = false;
    const auto elements = unrolled<N>([&](int i) {
      const bool is_wanted = first + i * step < end,
                 is_inside = rows.index_bounds.contain(indices[i]);
      if (is_wanted && !is_inside) refused = indices[i], has_refused = true;
      return read(is_wanted && is_inside, indices[i], column);
    });
    const auto found = unrolled<N>([&](int i) {
      return unrolled<PACK>([&](int j) {
        const Total weight = convert<Total>(weights[i]);
        if constexpr (is_given<Dense>) {
          return weight * convert<Total>(Dense::resolve(elements[i][j]));
        } else {
          return weight;
        }
      });
    });
    if (has_refused) rows.index_bounds.report(refused);
    return found;
  }

  template <int UNROLL>
  INLINE Totals total(i64 first, i64 step, i64 end, i64 column) const {
    Totals totals = {};
#pragma unroll 1
    for (; first < end; first += UNROLL * step) {
      const auto batch = terms<UNROLL>(first, step, end, column);
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) totals = Each<Sum, Total, PACK>::combine(totals, batch[i]);
    }
    return totals;
  }

 private:
  INLINE auto read(bool is_wanted, u64 row, u64 column) const {
    if constexpr (is_given<Dense>) {
      Word<PACK * sizeof(typename Dense::Element)> word = {};
      if (is_wanted) word = *reinterpret_cast<const decltype(word)*>(dense.address({row, column}));
      return bit_cast<Array<typename Dense::Element, PACK>>(word);
    } else {
      return Absent{};
    }
  }
};

template <typename Out, typename Total, int PACK>
INLINE void store_totals(const Out& out, u64 row, u64 column, const Array<Total, PACK>& totals) {
  using Element = typename Out::Element;
  const auto pack = unrolled<PACK>([&](int j) { return convert<Element>(totals[j]); });
  store_pack(out.address({row, column}), pack);
}

// Each task, which is a row or a tile, has a team: 2^`across_bits` lanes side by side on a band of
// columns, times 2^`along_bits` that take its entries in turn. All tasks of one band come before
// the next band's, so the part of the dense matrix that is being gathered from can stay in L2.
struct Teams {
  i64 width;
  u32 across_bits, along_bits;
  Divisor<u32> blocks_per_band;

  struct Seat {
    i64 task, column;
    u32 turn, turns;
  };

  INLINE Seat seat(int pack) const {
    const u32 band = blocks_per_band.divide(blockIdx.x);
    const i64 thread = i64(blockIdx.x - band * blocks_per_band.value) * blockDim.x + threadIdx.x;
    const u32 side = threadIdx.x & ((1 << across_bits) - 1), turns = 1 << along_bits;
    const i64 column = ((i64(band) << across_bits) + side) * pack;
    return {thread >> (across_bits + along_bits), column, threadIdx.x >> across_bits & (turns - 1),
            turns};
  }

  // Over the turns. Every lane of the warp must call it.
  template <typename Total, int PACK>
  INLINE Array<Total, PACK> add_up(Array<Total, PACK> own) const {
    for (u32 step = 1 << across_bits; step < 1 << (across_bits + along_bits); step *= 2) {
      own = Each<Sum, Total, PACK>::combine(own, shuffle_xor(own, step));
    }
    return own;
  }
};
