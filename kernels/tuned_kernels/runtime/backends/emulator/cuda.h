// Stands in for CUDA when a kernel is built for the CPU. `scheduler.cpp` implements what is only
// declared here. Keep this free of the C++ library, which would make every build five times slower.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define memcpy __builtin_memcpy

struct dim3 {
  unsigned x, y, z;
};

// What a lane gets from a warp collective: the value that its source lane passed, the lanes that
// passed anything but zero, or the lanes that passed what it did.
enum class Collective { shuffle, ballot, match };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void emulator_barrier(const char* file, int line);
// Waits for the lanes of `mask`.
unsigned long long emulator_exchange(Collective kind, unsigned mask, unsigned long long value,
                                     unsigned source_lane);
// One turn of a spin loop. Nothing else runs meanwhile, so a long spin is reported as a deadlock.
void emulator_spin();
char* emulator_dynamic_shared();
// Waits for every thread of the cluster. Returns the value that each of its blocks passed.
const unsigned long long* emulator_cluster_gather(unsigned long long value);

// The linker's marks: this library's start, and the zeroed data that holds its shared memory.
extern char __ehdr_start[] __attribute__((visibility("hidden")));
extern char __bss_start[] __attribute__((visibility("hidden")));
extern char _end[] __attribute__((visibility("hidden")));
}

// What a built library exports for each kernel.
struct EmulatedKernel {
  void (*thread)(const char* parameters);
  unsigned long parameter_bytes;
  char *library, *shared_begin, *shared_end;
};

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator_barrier(file, line);
}

inline void __threadfence_block() {}
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emulator_spin(); }

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned source_lane) {
  static_assert(sizeof(T) <= 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator_exchange(Collective::shuffle, mask, bits, source_lane % 32);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flipped) {
  return __shfl_sync(mask, value, threadIdx.x ^ flipped);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return emulator_exchange(Collective::ballot, mask, vote, threadIdx.x % 32);
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == mask; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, false); }

inline unsigned __match_any_sync(unsigned mask, unsigned long long value) {
  return emulator_exchange(Collective::match, mask, value, threadIdx.x % 32);
}

// One thread runs at a time, so plain arithmetic is atomic.
#define EMULATED_ATOMIC(NAME, RESULT) \
  template <typename T>               \
  T NAME(T* address, T value) {       \
    const T old = *address;           \
    *address = RESULT;                \
    return old;                       \
  }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicSub, old - value)
EMULATED_ATOMIC(atomicMin, value < old ? value : old)
EMULATED_ATOMIC(atomicMax, value > old ? value : old)
EMULATED_ATOMIC(atomicAnd, (old & value))
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicXor, old ^ value)
EMULATED_ATOMIC(atomicExch, value)
#undef EMULATED_ATOMIC

template <typename T>
T atomicCAS(T* address, T expected, T value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift % 32);
}

namespace emulator {

// Where the parameter of type T ends, if those before it end at `offset`.
template <typename T>
constexpr unsigned long end_of(unsigned long offset) {
  return (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
}

template <typename T, unsigned long END>
struct Parameter {
  using Type = T;
  static constexpr unsigned long START = END - sizeof(T);
};

// Unpacks a buffer laid out as CUDA lays out a kernel's parameters. The recursion is over types,
// because every function, however small, adds milliseconds to a build.
template <auto KERNEL, typename Unplaced, unsigned long END = 0, typename... Placed>
struct Entry {
  static constexpr unsigned long BYTES = END;
  __attribute__((no_sanitize("address", "alignment"))) static void thread(const char* buffer) {
    KERNEL(*reinterpret_cast<const typename Placed::Type*>(buffer + Placed::START)...);
  }
};

template <auto KERNEL, typename Next, typename... Rest, unsigned long END, typename... Placed>
struct Entry<KERNEL, void (*)(Next, Rest...), END, Placed...>
    : Entry<KERNEL, void (*)(Rest...), end_of<Next>(END), Placed...,
            Parameter<Next, end_of<Next>(END)>> {};

template <auto KERNEL>
constexpr EmulatedKernel describe() {
  using Unpacking = Entry<KERNEL, decltype(KERNEL)>;
  return {Unpacking::thread, Unpacking::BYTES, __ehdr_start, __bss_start, _end};
}

}  // namespace emulator
