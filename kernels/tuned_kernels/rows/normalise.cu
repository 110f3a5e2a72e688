// Softmax and the norms: a few statistics of a row, and then each element rewritten by them.
//
// A team of threads, from part of a warp to a cluster of blocks, strides through the row, and each
// thread loads ITEMS packs at once. If the row is HELD, that is all of it: it stays in registers
// and memory is read once. Otherwise each statistic reads it again, mostly from L2.
#include "../reduce/team.cuh"
#include "cluster.cuh"
#include "formulas.cuh"
#include "window.cuh"

struct NoCluster {
  INLINE explicit NoCluster(u32) {}

  template <typename Op, typename T>
  INLINE T total(T own) {
    return own;
  }
};

// One thread's part in a row. Its elements are `in`, plus any `residual`, rounded as `out` is.
template <typename T, int PACK, int ITEMS, bool HELD, bool RAGGED, bool LEAN, typename Peers,
          typename Columns, typename In, typename Residual, typename Weight, typename Bias,
          typename Out, typename Sums>
struct SharedRow {
  using Offset = typename Columns::Offset;
  using Element = typename Out::Element;
  using Batch = Array<Array<Element, PACK>, ITEMS>;

  const Team& team;
  Peers& peers;
  Window<PACK, RAGGED, Columns> window;
  Offset skew, start, step;  // Of the row in its first pack; of this thread's packs.
  In in;
  Residual residual;
  Weight weight;
  Bias bias;
  Out out;
  Sums sums;
  T share, first;  // One over the width; the row's first element.
  Batch held;
  Array<Array<T, PACK>, ITEMS> wide;

  INLINE void open() {
    first = convert<T>(load<1>(Window<1, false, Columns>{window.columns, window.width}, 0)[0][0]);
    if constexpr (HELD) held = load<ITEMS>(window, start - skew);
    share = 1 / T(window.columns.count);
    if constexpr (HELD) write_sums(held, start - skew);
    if constexpr (HELD && !LEAN) {
      wide = unrolled<ITEMS>([&](int item) { return widened<T>(held[item]); });
#ifdef __CUDA_ARCH__
      if constexpr (same_type<T, float>) {
#pragma unroll
        for (int i = 0; i < ITEMS * PACK; ++i) asm volatile("" : "+f"(wide[i / PACK][i % PACK]));
      }
#endif
    }
  }

  // The same row, read from memory again. A rare path that uses it costs the common one no
  // registers.
  INLINE auto reread() const {
    return SharedRow<T, PACK, 1, false, RAGGED, LEAN, Peers, Columns, In, Residual, Weight, Bias,
                     Out, Sums>{team,     peers,  window, skew, start, step,  in,
                                residual, weight, bias,   out,  sums,  share, first};
  }

  template <typename Op, typename Term>
  INLINE T total(Term term) {
    const T identity = Op::template identity<T>();
    T own = identity;
    for_batches([&](const Batch& batch, Offset column) {
      const auto of_pack = [&](int item) {
        const Offset at = column + item * step;
        const auto values = HELD && !LEAN ? wide[item] : widened<T>(batch[item]);
        const T total = fold<Op>(unrolled<PACK>(
            [&](int i) { return !RAGGED || window.has(at + i) ? term(values[i]) : identity; }));
        return RAGGED || window.has(at) ? total : identity;
      };
      const T of_batch = fold<Op>(unrolled<ITEMS>(of_pack));
      own = HELD ? of_batch : Op::combine(own, of_batch);
    });
    return peers.template total<Op>(team.total<Op, true>(own));
  }

  template <typename Result>
  INLINE void write(Result result) {
    for_batches([&](const Batch& batch, Offset column) {
      if constexpr (!HELD) write_sums(batch, column);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        const Offset at = column + item * step;
        if (!RAGGED && !window.has(at)) continue;
        const auto values = HELD && !LEAN ? wide[item] : widened<T>(batch[item]);
        const auto weights = read_or(T(1), weight, at), biases = read_or(T(-0.0), bias, at);
        const auto each = [&](int i) {
          return convert<Element>(result(values[i]) * weights[i] + biases[i]);
        };
        window.write(out, at, unrolled<PACK>(each));
      }
    });
  }

 private:
  INLINE void write_sums(const Batch& batch, Offset column) const {
    if constexpr (is_given<Sums>) {
#pragma unroll
      for (int item = 0; item < ITEMS; ++item)
        window.write(sums, column + item * step, batch[item]);
    }
  }

  template <typename Visit>
  INLINE void for_batches(Visit visit) {
    if constexpr (HELD) {
      visit(held, start - skew);
    } else {
#pragma unroll 1
      for (Offset at = start; at < window.width + skew; at += ITEMS * step) {
        visit(load<ITEMS>(window, at - skew), at - skew);
      }
    }
  }

  template <int N, int SIZE, bool IS_RAGGED>
  INLINE auto load(const Window<SIZE, IS_RAGGED, Columns>& from, Offset column) const {
    const auto read = [&](const auto& operand) {
      return unrolled<N>([&](int item) { return from.read(operand, column + item * step); });
    };
    const auto each = [](auto make) {
      return unrolled<N>([&](int item) {
        return unrolled<SIZE>([&](int i) { return convert<Element>(make(item, i)); });
      });
    };
    const auto own = read(in);
    if constexpr (is_given<Residual>) {
      const auto added = read(residual);
      return each(
          [&](int item, int i) { return convert<T>(own[item][i]) + convert<T>(added[item][i]); });
    } else {
      return each([&](int item, int i) { return own[item][i]; });
    }
  }

  template <typename Optional>
  INLINE Array<T, PACK> read_or(T neutral, const Optional& operand, Offset column) const {
    if constexpr (is_given<Optional>) {
      return widened<T>(window.read(operand, column));
    } else {
      return unrolled<PACK>([&](int) { return neutral; });
    }
  }
};

template <typename Formula, typename T, int PACK, int ITEMS, bool HELD, bool RAGGED, typename Peers,
          int MOST_THREADS, bool LEAN, typename Rows, typename Columns, typename... Tensors>
__global__ void __launch_bounds__(MOST_THREADS, LEAN ? 0 : 1)
    normalise_rows(Team team, Rows rows, Columns columns, double eps, Tensors... tensors) {
  using Offset = typename Rows::Offset;
  const auto place = team.place<Offset>();
  const bool has_row = place.row < rows.count;
  const auto at = rows.unravel(has_row ? place.row : 0);
  Peers peers(team.blocks.value);
  SharedRow<T, PACK, ITEMS, HELD, RAGGED, LEAN, Peers, Columns, decltype(tensors.row(at))...> row =
      {team,
       peers,
       {columns, has_row ? columns.count : 0},
       0,
       place.member * PACK,
       place.members * PACK,
       tensors.row(at)...};
  if (RAGGED) row.skew = reinterpret_cast<u64>(row.out.data) / sizeof(*row.out.data) % PACK;
  row.open();
  Formula::apply(row, T(eps));
}
