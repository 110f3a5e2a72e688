// Hiding the gap between two launches, on Hopper.
#pragma once

#include "base.cuh"

// Lets the next launch start if it is dependent, and waits for the last one to end. Every thread of
// a dependent launch calls this before it touches memory.
INLINE void take_turn() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}
