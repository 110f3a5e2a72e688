#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

#define EMULATOR_FUNCTOR(NAME, RESULT)              \
  template <typename T>                             \
  struct NAME {                                     \
    T operator()(T a, T b) const { return RESULT; } \
  };
EMULATOR_FUNCTOR(plus, a + b)
EMULATOR_FUNCTOR(less, b < a ? b : a)
EMULATOR_FUNCTOR(greater, a < b ? b : a)
EMULATOR_FUNCTOR(bit_and, (a & b))
EMULATOR_FUNCTOR(bit_or, a | b)
EMULATOR_FUNCTOR(bit_xor, a ^ b)

template <typename T, typename Combine>
T reduce(const coalesced_group& group, T value, Combine combine) {
  return emulator::Gathered<T>(emulator::Collective::reduce, group.lanes, value).fold(combine);
}

}  // namespace cooperative_groups
