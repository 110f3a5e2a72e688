// Reading and writing a row in packs that are aligned in the output.
#pragma once

#include "../reduce/folds.cuh"
#include "packs.cuh"
#include "rows.cuh"

// How a pack of an operand lies: as the output's does, as one element, as one element and then the
// next, or in any other way.
enum class Access { packed, repeated, stepped, scattered };

// A `RowTensor` in which each element stands for a run of columns, as a channel's weight does for
// its positions. A run is no shorter than a pack.
template <typename View, typename Offset>
struct InRuns {
  using Element = typename View::Element;

  struct Row : View::Row {
    Divisor<Offset> run;
  };

  View view;
  Divisor<Offset> run;

  template <typename Position>
  INLINE Row row(const Position& at) const {
    return {view.row(at), run};
  }
};

// A `RowTensor`, or one of its rows, with its `Access`.
template <Access ACCESS, typename View>
struct Operand {
  using Element = typename View::Element;

  View view;

  template <typename Position>
  INLINE auto row(const Position& at) const {
    return Operand<ACCESS, typename View::Row>{view.row(at)};
  }
};

// For a tensor with one element for each row.
template <typename Row, typename T>
INLINE void store_if_given(const Row& row, T value) {
  if constexpr (is_given<Row>) *row.data = convert<typename Row::Element>(value);
}

// The packs of a row that start before column `end`.
template <int PACK, typename Columns>
struct Window {
  using Offset = typename Columns::Offset;

  const Columns& columns;
  Offset end;

  INLINE bool has(Offset column) const { return column < end; }

  // A pack outside the window is zero.
  template <Access ACCESS, typename Row>
  INLINE auto read(const Operand<ACCESS, Row>& operand, Offset first) const {
    using Element = typename Row::Element;
    const auto address = [&](int i) { return address_of<ACCESS>(operand.view, first + i); };
    Word<PACK * sizeof(Element)> bits = {};
    if (has(first)) {
      if constexpr (ACCESS == Access::packed) {
        bits = *reinterpret_cast<const decltype(bits)*>(address(0));
      } else {
        const auto each = [&](int i) { return *address(ACCESS == Access::repeated ? 0 : i); };
        bits = bit_cast<decltype(bits)>(unrolled<PACK>(each));
      }
    }
    const auto stored = bit_cast<Array<Element, PACK>>(bits);
    return unrolled<PACK>([&](int i) { return Row::resolve(stored[i]); });
  }

  // N packs, which start `step` apart.
  template <int N, typename Given>
  INLINE auto read(const Given& operand, Offset first, Offset step) const {
    return unrolled<N>([&](int item) { return read(operand, first + item * step); });
  }

  // A pack as `T`s, which are all `neutral` if the operand is `Absent`.
  template <typename T, typename Given>
  INLINE Array<T, PACK> read_or(T neutral, const Given& operand, Offset first) const {
    if constexpr (is_given<Given>) {
      return widened<T>(read(operand, first));
    } else {
      return unrolled<PACK>([&](int) { return neutral; });
    }
  }

  template <typename T, typename Row>
  INLINE Array<T, PACK> read_or(T, const Operand<Access::stepped, Row>& operand,
                                Offset first) const {
    const Row& row = operand.view;
    const Offset column = has(first) ? first : 0, number = row.run.divide(column);
    const Offset left = (number + 1) * row.run.value - column;
    const T own = convert<T>(row.read({number}));
    const T next = convert<T>(row.read({number + (left < PACK)}));
    return unrolled<PACK>([&](int i) { return i < left ? own : next; });
  }

  // Writes `value(i)` to each place in a pack.
  template <typename Row, typename Value>
  INLINE void write_each(const Row& row, Offset first, Value value) const {
    const auto rounded = [&](int i) { return convert<typename Row::Element>(value(i)); };
    write(row, first, unrolled<PACK>(rounded));
  }

  template <typename Row, typename Element>
  INLINE void write(const Row& row, Offset first, const Array<Element, PACK>& values) const {
    const auto stored = unrolled<PACK>([&](int i) { return Row::resolve(values[i]); });
    if (has(first)) store_pack(address_of<Access::packed>(row, first), stored);
  }

 private:
  template <Access ACCESS, typename Row>
  INLINE auto address_of(Row row, Offset column) const {
    if (ACCESS == Access::packed && PACK > 1) row.strides[0] = 1;  // Saves a multiplication.
    return row.address(columns.unravel(column));
  }
};
