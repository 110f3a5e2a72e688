// The operands of a product: out[batch, m, n] combines a[batch, m, k] with b[batch, n, k] over k.
//
// Each of the four axes may be several dimensions. A convolution is then a product whose `b` is an
// overlapping view of the image: n runs over the pixels, and k over the filter's taps.
#pragma once

#include "../reduce/folds.cuh"
#include "guarded_load.cuh"
#include "rows.cuh"

template <typename Offset_>
struct Sizes {
  using Offset = Offset_;

  Offset batch, m, n, k;
};

template <typename Offset, int RANK>
INLINE Offset reach(const Array<Offset, RANK>& position, const Offset (&strides)[RANK]) {
  Offset offset = 0;
#pragma unroll
  for (int d = 0; d < RANK; ++d) offset += position[d] * strides[d];
  return offset;
}

// Each tensor has dimensions of its own along an axis, merged as far as its strides allow.
template <typename Offset, int RANK>
struct Axis {
  Shape<Offset, RANK> shape;
  Offset strides[RANK];

  INLINE Offset operator()(Offset index) const { return reach(shape.unravel(index), strides); }
};

template <typename Element_, typename Offset_, int BATCH, int ROWS, int COLUMNS, bool CONJ,
          bool NEG>
struct Matrices {
  using Element = Element_;
  using Offset = Offset_;

  Element* data;
  Axis<Offset, BATCH> batch;
  Axis<Offset, ROWS> rows;
  Axis<Offset, COLUMNS> columns;

  static INLINE Element resolve(Element element) {
    return Tensor<Element, Offset, 1, CONJ, NEG>::resolve(element);
  }
};

// How one coordinate of a padded image follows from a row and a depth. Negative ones wrap round.
template <typename Offset, int ROWS, int DEPTH>
struct Coordinate {
  Offset rows[ROWS], columns[DEPTH], start, size;
};

// A convolution's padding: elements whose x or y lies outside the image are zero.
template <typename Offset, int ROWS, int DEPTH>
struct Border {
  Coordinate<Offset, ROWS, DEPTH> x, y;
  Offset start;
};

// A row's or a depth's share in the place of an element.
template <typename Offset>
struct Spot {
  Offset offset, x, y;
};

// `a` or `b`. It can be read PACK elements at a time: along k if BY_DEPTH, and else across rows.
template <int PACK_, bool BY_DEPTH_, typename Elements, typename Padding>
struct Operand {
  using Element = typename Elements::Element;
  using Offset = typename Elements::Offset;
  static constexpr int PACK = PACK_;
  static constexpr bool BY_DEPTH = BY_DEPTH_;

  Elements elements;
  Padding border;

  INLINE Spot<Offset> row(Offset batch, Offset number) const {
    const auto at = elements.rows.shape.unravel(number);
    const Offset offset = elements.batch(batch) + reach(at, elements.rows.strides);
    if constexpr (is_given<Padding>) {
      return {offset + border.start, reach(at, border.x.rows) + border.x.start,
              reach(at, border.y.rows) + border.y.start};
    } else {
      return {offset};
    }
  }

  INLINE Spot<Offset> depth(Offset k) const {
    const auto at = elements.columns.shape.unravel(k);
    const Offset offset = reach(at, elements.columns.strides);
    if constexpr (is_given<Padding>) {
      return {offset, reach(at, border.x.columns), reach(at, border.y.columns)};
    } else {
      return {offset};
    }
  }

  // Whether an element is there, and not in the padding.
  INLINE bool has(Spot<Offset> row, Spot<Offset> depth) const {
    if constexpr (is_given<Padding>) {
      return row.x + depth.x < border.x.size & row.y + depth.y < border.y.size;
    } else {
      return true;
    }
  }

  // The stored bits of N elements, or zeros. They stay packed until `values` is asked for, so that
  // nothing waits for the load before then.
  template <int N>
  INLINE auto read(Spot<Offset> row, Spot<Offset> depth, bool is_wanted = true) const {
    is_wanted &= has(row, depth);
    return load_if<N * sizeof(Element)>(is_wanted, elements.data + (row.offset + depth.offset));
  }

  template <typename T, int BYTES>
  static INLINE auto values(Word<BYTES> bits) {
    constexpr int N = BYTES / sizeof(Element);
    const auto stored = bit_cast<Array<Element, N>>(bits);
    return widened<T>(unrolled<N>([&](int i) { return Elements::resolve(stored[i]); }));
  }
};
