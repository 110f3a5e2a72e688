// What CUDA C++ has without any #include. `rewriting.py` sees to `__shared__`, `__launch_bounds__`
// and `asm`, which no macro could.
#pragma once

#include <string.h>

#ifdef __CUDACC_RTC__
// std::copy and std::fill use these, and the compiler would expand them to unchecked stores.
#define __builtin_memcpy memcpy
#define __builtin_memmove memcpy
#define __builtin_memset memset
#endif

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <type_traits>
#include <utility>

#define __CUDACC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 6
#define CUDA_VERSION 12060
#define CUDART_VERSION 12060

// With every call inlined, the debug information leads from any access to the user's own line.
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __restrict__
#define __restrict
#define __maxnreg__(...)
#define __align__(BYTES) __attribute__((aligned(BYTES)))
#define __builtin_assume(...) ((void)0)

#include "calls.h"
#include "vectors.h"

// They never change under a thread. Being constant, they are not instrumented.
extern "C" const emulator::Position emulator_constant_position asm("emulator_position");
static constexpr const uint3& threadIdx = emulator_constant_position.thread;
static constexpr const uint3& blockIdx = emulator_constant_position.block;
static constexpr const uint3& blockDim = emulator_constant_position.threads;
static constexpr const uint3& gridDim = emulator_constant_position.blocks;
constexpr int warpSize = 32;

#include "arithmetic.h"
#include "atomics.h"
#include "collectives.h"

[[noreturn]] inline void __trap() { emulator_fail("calls __trap()"); }
inline void __nanosleep(unsigned) {}

template <typename T>
T __ldg(const T* address) {
  return *address;
}
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldlu __ldg

template <typename T>
T __ldcv(const T* address) {
  return *address;
}

template <typename T>
void __stwb(T* address, std::common_type_t<T> value) {
  *address = value;
}
#define __stcg __stwb
#define __stcs __stwb
#define __stwt __stwb

namespace emulator {

template <typename Declared,
          typename Element = std::remove_cv_t<std::remove_all_extents_t<Declared>>>
Padding padding_of() {
  if constexpr (sizeof(Element) == 1 || std::is_union_v<Element>) {
    return Padding::up_to_half;
  } else if constexpr (std::is_trivially_copyable_v<Element>) {
    alignas(Element) unsigned char bytes[sizeof(Element)];
    for (auto& each : bytes) each = 1;
    __builtin_clear_padding((Element*)bytes);
    bool is_whole = true;
    for (auto each : bytes) is_whole &= each;
    return is_whole ? Padding::none : Padding::any;
  } else {
    return Padding::any;
  }
}

inline DynamicShared dynamic_array = {"", Padding::none};

template <typename Declared>
Declared& static_shared(const char* name) {
  return *(Declared*)emulator_static_shared(name, sizeof(Declared), padding_of<Declared>());
}

// Unchecked, as `dynamic_array` is no variable of the kernel's.
template <typename Declared>
__attribute__((no_sanitize("thread"))) Declared& dynamic_shared(const char* name) {
  const Padding own = padding_of<Declared>();
  dynamic_array = {name, own > dynamic_array.padding ? own : dynamic_array.padding};
  return *(Declared*)emulator_dynamic_shared();
}

constexpr void returning() {
  if (!__builtin_is_constant_evaluated()) emulator_returning();
}

template <typename... Parameters, unsigned long... N>
__attribute__((no_sanitize("thread"))) void call(void (*kernel)(Parameters...),
                                                 void* const* parameters,
                                                 std::index_sequence<N...>) {
  kernel(*static_cast<Parameters*>(parameters[N])...);
}

template <typename... Parameters>
constexpr auto positions(void (*)(Parameters...)) {
  return std::index_sequence_for<Parameters...>();
}

template <auto KERNEL>
void run_thread(void* const* parameters) {
  call(KERNEL, parameters, positions(KERNEL));
}

}  // namespace emulator

// The linker's marks of this library's start and end.
extern "C" char __ehdr_start[] __attribute__((visibility("hidden")));
extern "C" char _end[] __attribute__((visibility("hidden")));
