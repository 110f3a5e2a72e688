// Fixed-width integers and the few type utilities that kernels need. No system header is used
// anywhere, which keeps both NVRTC and the emulator's compiler fast.
#pragma once

#define INLINE __device__ __forceinline__
// For a large function that a kernel uses many times, which would take long to compile inline.
#define OUTLINE __device__ __attribute__((noinline))

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

template <typename A, typename B>
constexpr bool same_type = false;
template <typename A>
constexpr bool same_type<A, A> = true;

template <typename T, int N>
struct Array {
  T items[N];
  INLINE T& operator[](int i) { return items[i]; }
  INLINE const T& operator[](int i) const { return items[i]; }
};

template <typename To, typename From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// {make(0), ..., make(N - 1)}. Kernels gather their loads with this ahead of the first store, to
// have them all in flight: the compiler will not move a load above a store that might alias it.
template <int N, typename Make>
INLINE auto unrolled(Make make) {
  Array<decltype(make(0)), N> made;
#pragma unroll
  for (int i = 0; i < N; ++i) made[i] = make(i);
  return made;
}
