// Softmax and the norms: a few statistics of a row, and then each element rewritten by them.
//
// A team of threads, from part of a warp to a cluster of blocks, strides through the row, and each
// thread loads ITEMS packs at once. A RAGGED row starts or ends inside a pack. The elements at its
// two ends then go to the team's first threads, one each, so that no pack needs a mask.
#include "../reduce/team.cuh"
#include "cluster.cuh"
#include "formulas.cuh"
#include "window.cuh"

// Where a row stays between its statistics. In registers it is read once: as `stored` it takes the
// fewest, and as `computed` it need not be converted again. Memory is read again, mostly from L2.
enum class Kept { stored, computed, in_memory };

struct NoCluster {
  INLINE explicit NoCluster(u32) {}

  template <typename Op, typename T>
  INLINE T total(T own) {
    return own;
  }
};

// The tensors of one row. Its elements are `in`, plus any `residual`, rounded as `out` is.
template <typename T, typename In, typename Residual, typename Weight, typename Bias, typename Out,
          typename Sums>
struct RowTensors {
  using Element = typename Out::Element;

  In in;
  Residual residual;
  Weight weight;
  Bias bias;
  Out out;
  Sums sums;

  template <int N, int PACK, typename Columns, typename Offset>
  INLINE auto load(const Window<PACK, Columns>& window, Offset column, Offset step) const {
    const auto read = [&](const auto& operand) {
      return unrolled<N>([&](int item) { return window.read(operand, column + item * step); });
    };
    const auto own = read(in);
    if constexpr (is_given<Residual>) {
      const auto added = read(residual);
      return unrolled<N>([&](int item) {
        const auto x = widened<T>(own[item]), y = widened<T>(added[item]);
        return unrolled<PACK>([&](int i) { return convert<Element>(x[i] + y[i]); });
      });
    } else {
      return unrolled<N>([&](int item) { return widened<Element>(own[item]); });
    }
  }

  template <int PACK, typename Columns, typename Offset>
  INLINE void write_sums(const Window<PACK, Columns>& window, Offset column,
                         const Array<Element, PACK>& pack) const {
    if constexpr (is_given<Sums>) window.write(sums, column, pack);
  }

  template <int PACK, typename Columns, typename Offset, typename Result>
  INLINE void write(const Window<PACK, Columns>& window, Offset column,
                    const Array<T, PACK>& values, Result result) const {
    if (!window.has(column)) return;
    const auto read_or = [&](T neutral, const auto& operand) {
      if constexpr (sizeof(operand) == sizeof(Absent)) {
        return unrolled<PACK>([&](int) { return neutral; });
      } else {
        return widened<T>(window.read(operand, column));
      }
    };
    const auto weights = read_or(1, weight), biases = read_or(-0.0, bias);
    const auto each = [&](int i) {
      return convert<Element>(result(values[i]) * weights[i] + biases[i]);
    };
    window.write(out, column, unrolled<PACK>(each));
  }
};

// One thread's part in a row.
template <typename T, int PACK, int ITEMS, Kept KEPT, bool RAGGED, typename Peers, typename Columns,
          typename Tensors>
struct SharedRow {
  using Offset = typename Columns::Offset;
  using Element = typename Tensors::Element;
  using Batch = Array<Array<Element, PACK>, ITEMS>;

  const Team& team;
  Peers& peers;
  Tensors tensors;
  Window<1, Columns> whole;
  Window<PACK, Columns> packs;
  Offset start, step, loose_column;  // Of this thread's packs; of its element at an end.
  T share, first;                    // One over the width; the row's first element.
  Array<Element, 1> loose;
  Batch stored;
  Array<Array<T, PACK>, ITEMS> computed;

  INLINE void open() {
    first = convert<T>(tensors.template load<1>(whole, Offset(0), step)[0][0]);
    if constexpr (RAGGED) loose = tensors.template load<1>(whole, loose_column, step)[0];
    if constexpr (KEPT != Kept::in_memory)
      stored = tensors.template load<ITEMS>(packs, start, step);
    share = 1 / T(whole.columns.count);
    if constexpr (RAGGED) tensors.write_sums(whole, loose_column, loose);
#pragma unroll
    for (int item = 0; item < ITEMS * (KEPT != Kept::in_memory); ++item) {
      tensors.write_sums(packs, start + item * step, stored[item]);
      if constexpr (KEPT == Kept::computed) computed[item] = pinned(widened<T>(stored[item]));
    }
  }

  // The same row, from memory. A rare path that uses it costs the common one no registers.
  INLINE auto reread() const {
    return SharedRow<T, PACK, 1, Kept::in_memory, RAGGED, Peers, Columns, Tensors>{
        team, peers, tensors, whole, packs, start, step, loose_column, share, first, loose};
  }

  template <typename Op, typename Term>
  INLINE T total(Term term) const {
    const T identity = Op::template identity<T>();
    T own = RAGGED && whole.has(loose_column) ? term(convert<T>(loose[0])) : identity;
    for_packs([&](Offset column, const auto&, const auto& values) {
      const T of_pack = fold<Op>(unrolled<PACK>([&](int i) { return term(values[i]); }));
      own = packs.has(column) ? Op::combine(own, of_pack) : own;
    });
    return peers.template total<Op>(team.total<Op, true>(own));
  }

  template <typename Result>
  INLINE void write(Result result) const {
    for_packs([&](Offset column, const auto& pack, const auto& values) {
      if constexpr (KEPT == Kept::in_memory) tensors.write_sums(packs, column, pack);
      tensors.write(packs, column, values, result);
    });
    if constexpr (RAGGED) tensors.write(whole, loose_column, widened<T>(loose), result);
  }

 private:
  template <typename Visit>
  INLINE void for_packs(Visit visit) const {
    const auto in_batch = [&](const Batch& batch, Offset column) {
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        visit(column + item * step, batch[item],
              KEPT == Kept::computed ? computed[item] : widened<T>(batch[item]));
      }
    };
    if constexpr (KEPT == Kept::in_memory) {
#pragma unroll 1
      for (Offset column = start; column < packs.end; column += ITEMS * step) {
        in_batch(tensors.template load<ITEMS>(packs, column, step), column);
      }
    } else {
      in_batch(stored, start);
    }
  }

  // Left alone, the compiler would save the registers and convert again at each use.
  static INLINE Array<float, PACK> pinned(Array<float, PACK> values) {
#ifdef __CUDA_ARCH__
#pragma unroll
    for (float& value : values.items) asm volatile("" : "+f"(value));
#endif
    return values;
  }
};

template <typename Formula, typename T, int PACK, int ITEMS, Kept KEPT, bool RAGGED, typename Peers,
          int MOST_THREADS, typename Rows, typename Columns, typename... Given>
__global__ void __launch_bounds__(MOST_THREADS, KEPT == Kept::computed)
    normalise_rows(Team team, Rows rows, Columns columns, double eps, Given... given) {
  using Offset = typename Rows::Offset;
  const auto place = team.place<Offset>();
  const bool has_row = place.row < rows.count;
  const auto at = rows.unravel(has_row ? place.row : 0);
  using Tensors = RowTensors<T, decltype(given.row(at))...>;
  const Tensors tensors = {given.row(at)...};

  const Offset width = has_row ? columns.count : 0;
  const Offset head = RAGGED && has_row ? -reinterpret_cast<u64>(tensors.out.data) /
                                              sizeof(*tensors.out.data) % PACK
                                        : 0;
  const Offset in_packs = RAGGED ? (width - head) / PACK * PACK : width;
  Peers peers(team.blocks.value);
  SharedRow<T, PACK, ITEMS, KEPT, RAGGED, Peers, Columns, Tensors> row = {
      team,
      peers,
      tensors,
      {columns, width},
      {columns, head + in_packs},
      head + place.member * PACK,
      place.members * PACK,
      place.member + (place.member < head ? 0 : in_packs)};
  row.open();
  Formula::apply(row, T(eps));
}
