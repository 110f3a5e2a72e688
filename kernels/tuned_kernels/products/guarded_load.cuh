// A load under a predicate. From an `if`, the compiler would work the address out under it too,
// and could then share nothing between neighbouring loads.
#pragma once

#include "packs.cuh"

#define LOAD_IF(INSTRUCTION, ADDRESS, WANTED, ...)                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " WANTED ", 0; @p ld.global." INSTRUCTION \
               ", [" ADDRESS "]; }"                                                      \
               : __VA_ARGS__                                                             \
               : "l"(__cvta_generic_to_global(from)), "r"(u32(is_wanted)))

// Zeros unless it `is_wanted`.
template <int BYTES>
INLINE Word<BYTES> load_if(bool is_wanted, const void* from) {
  Word<BYTES> word = {};
#ifdef __CUDA_ARCH__
  if constexpr (BYTES == 2) {
    LOAD_IF("u16 %0", "%1", "%2", "+h"(word.bits));
    return word;
  } else if constexpr (BYTES == 4) {
    LOAD_IF("u32 %0", "%1", "%2", "+r"(word.parts[0]));
    return word;
  } else if constexpr (BYTES == 16) {
    auto& w = word.parts;
    LOAD_IF("v4.u32 {%0, %1, %2, %3}", "%4", "%5", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
    return word;
  }
#endif
  if (is_wanted) word = *static_cast<const Word<BYTES>*>(from);
  return word;
}

#undef LOAD_IF
