// Shapes and strided tensors. Dimensions run from the innermost outwards, and are padded to RANK
// with size 1. `Offset` is u32 when every element is within 2^31 of its tensor's start, else u64.
#pragma once

#include "numbers.cuh"

// Division by a run-time constant as a multiply and a shift. Exact below half of Offset's range.
template <typename Offset>
struct Divisor {
  Offset value, magic, shift;

  INLINE Offset divide(Offset n) const {
    if constexpr (sizeof(Offset) == 4) {
      return (__umulhi(n, magic) + n) >> shift;
    } else {
      return (__umul64hi(n, magic) + n) >> shift;
    }
  }
};

template <typename Offset_, int RANK>
struct Shape {
  using Offset = Offset_;
  using Position = Array<Offset, RANK>;

  Offset count;
  Divisor<Offset> sizes[RANK];

  INLINE Position unravel(Offset flat) const {
    Position position;
#pragma unroll
    for (int d = 0; d < RANK - 1; ++d) {
      const Offset outer = sizes[d].divide(flat);
      position[d] = flat - outer * sizes[d].value;
      flat = outer;
    }
    position[RANK - 1] = flat;
    return position;
  }
};

// CONJ and NEG are torch's lazy flags: the tensor's values are those of its memory, transformed.
template <typename Element_, typename Offset, int RANK, bool CONJ = false, bool NEG = false>
struct Tensor {
  using Element = Element_;
  using Position = Array<Offset, RANK>;

  Element* data;
  Offset strides[RANK];

  INLINE Element* address(const Position& position) const {
    Offset offset = 0;
#pragma unroll
    for (int d = 0; d < RANK; ++d) offset += position[d] * strides[d];
    return data + offset;
  }

  // Memory to value, and value to memory: both flags are their own inverses.
  static INLINE Element resolve(Element element) {
    if constexpr (CONJ) element.im = negate(element.im);
    if constexpr (NEG) element = negate(element);
    return element;
  }

  INLINE Element read(const Position& position) const { return resolve(*address(position)); }
};
