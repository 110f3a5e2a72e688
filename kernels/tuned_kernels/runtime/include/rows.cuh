// Tensors seen as rows. One `Shape` runs across the rows and another along them, and each may have
// several dimensions. `runtime/rows.py` makes the arguments.
#pragma once

#include "layout.cuh"

template <typename Element_, typename Offset, int ACROSS, int ALONG, bool CONJ = false,
          bool NEG = false>
struct RowTensor {
  using Element = Element_;
  using Row = Tensor<Element, Offset, ALONG, CONJ, NEG>;

  Element* data;
  Offset across[ACROSS], along[ALONG];

  INLINE Row row(const Array<Offset, ACROSS>& position) const {
    Offset offset = 0;
#pragma unroll
    for (int d = 0; d < ACROSS; ++d) offset += position[d] * across[d];
    Row row = {data + offset};
#pragma unroll
    for (int d = 0; d < ALONG; ++d) row.strides[d] = along[d];
    return row;
  }
};

// An optional tensor that was not given.
struct Absent {
  u8 unused;

  template <typename Position>
  INLINE Absent row(const Position&) const {
    return {};
  }
};

template <typename T>
constexpr bool is_given = !same_type<T, Absent> && !same_type<T, const Absent>;
