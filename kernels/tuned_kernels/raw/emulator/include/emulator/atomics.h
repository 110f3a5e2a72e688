// Atomic operations and fences. One thread runs at a time, so their scope makes no difference.
#pragma once

namespace emulator {

template <typename T, typename Update>
T atomically(Atomic kind, T* address, Update update) {
  T old;
  emulator_atomic_read(kind, address, &old, sizeof old);
  const T value = update(old);
  emulator_atomic_write(address, &value, sizeof value);
  return old;
}

}  // namespace emulator

// Overloads and not templates, as users add their own, such as an atomicMax of floats.
#define EMULATOR_ATOMIC_NAMED(NAME, T, KIND, RESULT)                                             \
  inline T NAME(T* address, T value) {                                                           \
    return emulator::atomically(emulator::Atomic::KIND, address, [&](T old) { return RESULT; }); \
  }
#define EMULATOR_ATOMIC(NAME, ...)                 \
  EMULATOR_ATOMIC_NAMED(NAME, __VA_ARGS__)         \
  EMULATOR_ATOMIC_NAMED(NAME##_block, __VA_ARGS__) \
  EMULATOR_ATOMIC_NAMED(NAME##_system, __VA_ARGS__)
#define COMPARE_AND_SWAP_NAMED(NAME, T)                                                \
  inline T NAME(T* address, T expected, T value) {                                     \
    return emulator::atomically(emulator::Atomic::compare_and_swap, address,           \
                                [&](T old) { return old == expected ? value : old; }); \
  }
#define COMPARE_AND_SWAP(T)                  \
  COMPARE_AND_SWAP_NAMED(atomicCAS, T)       \
  COMPARE_AND_SWAP_NAMED(atomicCAS_block, T) \
  COMPARE_AND_SWAP_NAMED(atomicCAS_system, T)
#define ORDER_AND_BITS(T)                                \
  EMULATOR_ATOMIC(atomicMin, T, update, min(old, value)) \
  EMULATOR_ATOMIC(atomicMax, T, update, max(old, value)) \
  EMULATOR_ATOMIC(atomicAnd, T, update, (old & value))   \
  EMULATOR_ATOMIC(atomicOr, T, update, old | value)      \
  EMULATOR_ATOMIC(atomicXor, T, update, old ^ value)
#define ADD_AND_EXCHANGE(T)                          \
  EMULATOR_ATOMIC(atomicAdd, T, update, old + value) \
  EMULATOR_ATOMIC(atomicExch, T, exchange, value)

ORDER_AND_BITS(int)
ORDER_AND_BITS(unsigned)
ORDER_AND_BITS(long long)
ORDER_AND_BITS(unsigned long long)
ADD_AND_EXCHANGE(int)
ADD_AND_EXCHANGE(unsigned)
ADD_AND_EXCHANGE(unsigned long long)
ADD_AND_EXCHANGE(float)
COMPARE_AND_SWAP(int)
COMPARE_AND_SWAP(unsigned)
COMPARE_AND_SWAP(unsigned long long)
COMPARE_AND_SWAP(unsigned short)
EMULATOR_ATOMIC(atomicAdd, double, update, old + value)
EMULATOR_ATOMIC(atomicSub, int, update, old - value)
EMULATOR_ATOMIC(atomicSub, unsigned, update, old - value)
EMULATOR_ATOMIC(atomicInc, unsigned, update, old >= value ? 0 : old + 1)
EMULATOR_ATOMIC(atomicDec, unsigned, update, old == 0 || old > value ? value : old - 1)
#undef ADD_AND_EXCHANGE
#undef ORDER_AND_BITS
#undef COMPARE_AND_SWAP
#undef COMPARE_AND_SWAP_NAMED

#if __CUDA_ARCH__ >= 900
// Each element is atomic by itself, as on a GPU.
inline float2 atomicAdd(float2* address, float2 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y)};
}

inline float4 atomicAdd(float4* address, float4 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y),
          atomicAdd(&address->z, value.z), atomicAdd(&address->w, value.w)};
}
#endif

inline void __threadfence_block() { emulator_fence(); }
inline void __threadfence() { emulator_fence(); }
inline void __threadfence_system() { emulator_fence(); }
