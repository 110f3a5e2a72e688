#pragma once

#include "reduce.h"

namespace cooperative_groups {

template <typename T, typename Combine = plus<T>>
T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  const emulator::Gathered<T> all(emulator::Collective::reduce, group.lanes, value);
  return all.fold(combine, group.below(emulator::lane() + 1));
}

template <typename T, typename Combine = plus<T>>
T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  const emulator::Gathered<T> all(emulator::Collective::reduce, group.lanes, value);
  return group.thread_rank() ? all.fold(combine, group.below(emulator::lane())) : T{};
}

}  // namespace cooperative_groups
