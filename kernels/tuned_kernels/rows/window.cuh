// Reading and writing a row in packs that are aligned in the output.
#pragma once

#include "packs.cuh"
#include "rows.cuh"

// How a pack of an operand lies: as the output's does, as one element, or in any other way.
enum class Access { packed, repeated, scattered };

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

// A RAGGED row starts or ends inside a pack. Its first pack then starts at a column below zero,
// which wraps round to one that the row does not have.
template <int PACK, bool RAGGED, typename Columns>
struct Window {
  using Offset = typename Columns::Offset;

  const Columns& columns;
  Offset width;

  INLINE bool has(Offset column) const { return column < width; }

  INLINE bool has_all(Offset first) const {
    return has(first) && (!RAGGED || has(first + PACK - 1));
  }

  // Elements outside the row are zero.
  template <Access ACCESS, typename Row>
  INLINE auto read(const Operand<ACCESS, Row>& operand, Offset first) const {
    using Element = typename Row::Element;
    const auto address = [&](int i) { return address_of<ACCESS>(operand.view, first + i); };
    Word<PACK * sizeof(Element)> bits = {};
    if (ACCESS == Access::packed && has_all(first)) {
      bits = *reinterpret_cast<const decltype(bits)*>(address(0));
    } else if (ACCESS == Access::scattered || RAGGED) {
      bits = bit_cast<decltype(bits)>(unrolled<PACK>(
          [&](int i) { return has(RAGGED ? first + i : first) ? *address(i) : Element{}; }));
    } else if (ACCESS == Access::repeated && has(first)) {
      bits = bit_cast<decltype(bits)>(unrolled<PACK>([&](int) { return *address(0); }));
    }
    const auto stored = bit_cast<Array<Element, PACK>>(bits);
    return unrolled<PACK>([&](int i) { return Row::resolve(stored[i]); });
  }

  template <typename Row, typename Element>
  INLINE void write(const Row& row, Offset first, const Array<Element, PACK>& values) const {
    const auto stored = unrolled<PACK>([&](int i) { return Row::resolve(values[i]); });
    if (has_all(first)) {
      store_pack(address_of<Access::packed>(row, first), stored);
    } else if (RAGGED) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        if (has(first + i)) *address_of<Access::packed>(row, first + i) = stored[i];
      }
    }
  }

 private:
  template <Access ACCESS, typename Row>
  INLINE auto address_of(Row row, Offset column) const {
    if (ACCESS == Access::packed && PACK > 1) row.strides[0] = 1;  // Saves a multiplication.
    return row.address(columns.unravel(column));
  }
};
