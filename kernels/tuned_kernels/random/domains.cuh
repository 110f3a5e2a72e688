// The values that a distribution's parameters may have. `domains.py` lists the same ones.
#pragma once

#include "bounds.cuh"
#include "math.cuh"

enum class Domain { finite, positive, not_negative, probability, count };

// NaN in place of a value outside DOMAIN, which is reported.
template <Domain DOMAIN, typename T>
INLINE T checked(T value, const Bounds& fault) {
  bool holds = value - value == 0;
  if constexpr (DOMAIN == Domain::positive) holds &= value > 0;
  if constexpr (DOMAIN != Domain::finite) holds &= value >= 0;
  if constexpr (DOMAIN == Domain::probability) holds &= value <= 1;
  if constexpr (DOMAIN == Domain::count) holds &= value == Math<>::floor(value);
  if (holds) return value;
  fault.report(bit_cast<i64>(double(value)));
  return bit_cast<float>(0x7fc00000u);
}

// An `Input` of `operands.cuh`, whose values are checked as they are decoded.
template <typename In, Domain DOMAIN>
struct Checked {
  In input;
  Bounds fault;

  template <typename Position>
  INLINE auto element(const Position& position) const {
    return input.element(position);
  }

  template <int PACK, typename Position>
  INLINE auto pack(const Position& position) const {
    return input.template pack<PACK>(position);
  }

  INLINE auto decode(typename In::Element element) const {
    return checked<DOMAIN>(In::decode(element), fault);
  }
};
