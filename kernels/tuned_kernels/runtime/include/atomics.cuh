// Atomic updates for every element type of up to 8 bytes.
#pragma once

#include "bits.cuh"
#include "numbers.cuh"

// `*target = change(*target)`. A change that would leave the bits as they are writes nothing, so a
// running maximum soon costs only a read.
template <typename T, typename Change>
INLINE void atomic_update(T* target, Change change) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 1) {
    // The hardware swaps no single byte. Its neighbour is written back as it was found.
    const u32 shift = reinterpret_cast<u64>(target) % 2 * 8;
    atomic_update(reinterpret_cast<u16*>(target - shift / 8), [&](u16 pair) {
      const u8 byte = bit_cast<u8>(change(bit_cast<T>(u8(pair >> shift))));
      return u16(pair & ~(0xff << shift) | byte << shift);
    });
  } else
#endif
  {
    using Bits = BitsOfSize<sizeof(T)>;
    Bits* const address = reinterpret_cast<Bits*>(target);
    for (Bits expected = *static_cast<volatile Bits*>(address);;) {
      const Bits changed = bit_cast<Bits>(change(bit_cast<T>(expected)));
      if (changed == expected) return;
      const Bits found = atomicCAS(address, expected, changed);
      if (found == expected) return;
      expected = found;
    }
  }
}

// Adds a whole pack in one instruction, where the hardware has one for it.
template <typename T, int N>
INLINE bool add_natively(T* target, const Array<T, N>& pack) {
#ifdef __CUDA_ARCH__
  constexpr int BYTES = sizeof(pack);
  constexpr bool IS_HOPPER = __CUDA_ARCH__ >= 900;
  if constexpr (BYTES >= 2) {
    const u64 to = __cvta_generic_to_global(target);
    using Register = BitsOfSize<(BYTES < 4 ? BYTES : 4)>;
    const auto w = bit_cast<Array<Register, BYTES / sizeof(Register)>>(pack);
#define REDUCE(TYPE, OPERAND, ...) \
  asm volatile("red.global.add." TYPE " [%0], " OPERAND ";" ::"l"(to), __VA_ARGS__ : "memory")
#define REDUCE_HALVES(TYPE)                                                                  \
  if constexpr (BYTES == 2) REDUCE("noftz." TYPE, "%1", "h"(w[0]));                          \
  if constexpr (BYTES == 4) REDUCE("noftz." TYPE "x2", "%1", "r"(w[0]));                     \
  if constexpr (BYTES == 8) REDUCE("noftz.v2." TYPE "x2", "{%1, %2}", "r"(w[0]), "r"(w[1])); \
  if constexpr (BYTES == 16)                                                                 \
    REDUCE("noftz.v4." TYPE "x2", "{%1, %2, %3, %4}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    if constexpr (same_type<T, Half> && (IS_HOPPER || BYTES <= 4)) {
      REDUCE_HALVES("f16")
      return true;
    } else if constexpr (same_type<T, BFloat16> && IS_HOPPER) {
      REDUCE_HALVES("bf16")
      return true;
    } else if constexpr (same_type<T, float> && N == 1) {
      REDUCE("f32", "%1", "f"(pack[0]));
      return true;
    } else if constexpr (same_type<T, float> && IS_HOPPER && N == 2) {
      REDUCE("v2.f32", "{%1, %2}", "f"(pack[0]), "f"(pack[1]));
      return true;
    } else if constexpr (same_type<T, float> && IS_HOPPER && N == 4) {
      REDUCE("v4.f32", "{%1, %2, %3, %4}", "f"(pack[0]), "f"(pack[1]), "f"(pack[2]), "f"(pack[3]));
      return true;
    }
#undef REDUCE_HALVES
#undef REDUCE
  }
#endif
  return false;
}

// Adds N neighbours in global memory, each atomically on its own. `target` is aligned to the whole
// pack. For bools it is a logical or, and the two parts of a complex number are added separately.
template <typename T, int N>
INLINE void atomic_add(T* target, const Array<T, N>& pack) {
  if constexpr (is_complex<T>) {
    using Part = typename T::Part;
    atomic_add(reinterpret_cast<Part*>(target), bit_cast<Array<Part, 2 * N>>(pack));
  } else if (add_natively(target, pack)) {
    return;
  } else if constexpr (N > 1) {
    const auto halves = bit_cast<Array<Array<T, N / 2>, 2>>(pack);
    atomic_add(target, halves[0]);
    atomic_add(target + N / 2, halves[1]);
  } else if constexpr (same_type<T, i64>) {
    atomicAdd(reinterpret_cast<u64*>(target), u64(pack[0]));
  } else if constexpr (sizeof(T) >= 4) {
    atomicAdd(target, pack[0]);
  } else if constexpr (is_small_float<T>) {
    atomic_update(target,
                  [&](T old) { return convert<T>(convert<float>(old) + convert<float>(pack[0])); });
  } else {
    atomic_update(target,
                  [&](T old) { return convert<T>(convert<int>(old) + convert<int>(pack[0])); });
  }
}
