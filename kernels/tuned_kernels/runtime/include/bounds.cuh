// Checked indices. A bad one is recorded in host memory, where `faults.py` finds it.
#pragma once

#include "base.cuh"

struct IndexFault {
  u32 claimed, ready;
  i64 op, index, size;
};

struct Bounds {
  IndexFault* fault;
  i64 op, size;

  INLINE bool contain(i64 index) const { return u64(index) < u64(size); }

  // Only the first fault is kept. The host may look at any moment, so `ready` is written last.
  INLINE void report(i64 index) const {
    volatile IndexFault* record = fault;
    if (record->claimed || atomicCAS(&fault->claimed, 0u, 1u)) return;
    record->op = op;
    record->index = index;
    record->size = size;
    __threadfence_system();
    record->ready = 1;
  }
};
