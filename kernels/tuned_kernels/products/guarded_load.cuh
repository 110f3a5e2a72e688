// Loads and stores under a predicate. From an `if`, the compiler would work the address out under
// it too, and could then share nothing between neighbouring accesses.
#pragma once

#include "packs.cuh"

#define LOAD_IF(INSTRUCTION, ADDRESS, WANTED, ...)                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " WANTED ", 0; @p ld.global." INSTRUCTION \
               ", [" ADDRESS "]; }"                                                      \
               : __VA_ARGS__                                                             \
               : "l"(__cvta_generic_to_global(from)), "r"(u32(is_wanted)))

// Zeros unless it `is_wanted`.
template <int BYTES, bool IS_GLOBAL = true>
INLINE Word<BYTES> load_if(bool is_wanted, const void* from) {
  Word<BYTES> word = {};
#ifdef __CUDA_ARCH__
  if constexpr (IS_GLOBAL && BYTES == 2) {
    LOAD_IF("u16 %0", "%1", "%2", "+h"(word.bits));
    return word;
  } else if constexpr (IS_GLOBAL && BYTES == 4) {
    LOAD_IF("u32 %0", "%1", "%2", "+r"(word.parts[0]));
    return word;
  } else if constexpr (IS_GLOBAL && BYTES == 8) {
    LOAD_IF("v2.u32 {%0, %1}", "%2", "%3", "+r"(word.parts[0]), "+r"(word.parts[1]));
    return word;
  } else if constexpr (IS_GLOBAL && BYTES == 16) {
    auto& w = word.parts;
    LOAD_IF("v4.u32 {%0, %1, %2, %3}", "%4", "%5", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
    return word;
  }
#endif
  if (is_wanted) word = *static_cast<const Word<BYTES>*>(from);
  return word;
}

#define STORE_IF(TYPE, VALUES, ...)                                                        \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global." TYPE " [%0], " VALUES \
               "; }" ::"l"(__cvta_generic_to_global(to)),                                  \
               "r"(u32(is_wanted)), __VA_ARGS__)

// The kernel must not read what it stores so: the compiler is not told of the write.
template <bool IS_GLOBAL = true, int BYTES>
INLINE void store_if(bool is_wanted, void* to, Word<BYTES> word) {
#ifdef __CUDA_ARCH__
  if constexpr (IS_GLOBAL) {
    if constexpr (BYTES == 2) {
      STORE_IF("u16", "%2", "h"(word.bits));
    } else if constexpr (BYTES == 4) {
      STORE_IF("u32", "%2", "r"(word.parts[0]));
    } else if constexpr (BYTES == 8) {
      STORE_IF("v2.u32", "{%2, %3}", "r"(word.parts[0]), "r"(word.parts[1]));
    } else {
      const auto& w = word.parts;
      STORE_IF("v4.u32", "{%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    }
    return;
  }
#endif
  if (is_wanted) *static_cast<Word<BYTES>*>(to) = word;
}

#undef LOAD_IF
#undef STORE_IF
