// The built-in vector types, with CUDA's alignments.
#pragma once

#define VECTORS_BUT_THREE(NAME, T)                                              \
  struct NAME##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) NAME##4 { T x, y, z, w; }; \
  constexpr NAME##1 make_##NAME##1(T x) { return {x}; }                         \
  constexpr NAME##2 make_##NAME##2(T x, T y) { return {x, y}; }                 \
  constexpr NAME##3 make_##NAME##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define VECTORS(NAME, T)         \
  struct NAME##3 { T x, y, z; }; \
  VECTORS_BUT_THREE(NAME, T)

VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS_BUT_THREE(uint, unsigned)
VECTORS(long, long)
VECTORS(ulong, unsigned long)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
VECTORS(float, float)
VECTORS(double, double)
#undef VECTORS
#undef VECTORS_BUT_THREE

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 of) : x(of.x), y(of.y), z(of.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
