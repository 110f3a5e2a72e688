// CUDA's math functions and intrinsics, beyond those of <math.h>. An approximate one gives the
// accurate result, which is within its bound.
#pragma once

namespace emulator {

template <typename To, typename From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

inline float flushed(float x) { return fabsf(x) < __FLT_MIN__ ? copysignf(0, x) : x; }

// A GPU goes by the logarithm, so a negative base gives NaN.
inline float fast_power(float x, float y) { return exp2(y * log2(double(x))); }

// By Newton's method, on erfc in the tails so that they keep their digits.
inline double inverse_erf(double x) {
  const double size = fabs(x);
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  double y = sqrt(-log1p(-size * size)) * 0.9;
  for (int step = 0; step < 40; ++step) {
    y += (size < 0.5 ? size - erf(y) : erfc(y) - (1 - size)) * exp(y * y) / M_2_SQRTPI;
  }
  return copysign(y, x);
}

inline double rounded(double x, char mode) {
  return mode == 'n' ? rint(x) : mode == 'z' ? trunc(x) : mode == 'u' ? ceil(x) : floor(x);
}

// As PTX's cvt: it saturates, and NaN gives 0, or the top bit alone if either side has 64 bits.
template <typename Integer, typename Float>
Integer to_integer(Float x, char mode) {
  constexpr bool IS_SIGNED = std::is_signed_v<Integer>;
  constexpr auto TOP = 1ull << (8 * sizeof(Integer) - 1);
  constexpr Integer LEAST = IS_SIGNED ? TOP : 0, MOST = ~LEAST;
  if (x != x) return sizeof(Integer) == 8 || sizeof(Float) == 8 ? TOP : 0;
  const double whole = rounded(x, mode);
  return whole <= LEAST ? LEAST : whole >= MOST ? MOST : Integer(whole);
}

// Exact at whole and half numbers, as sin(M_PI * x) is not.
inline double sine_of_half_turns(double x) {
  const double near_zero = remainder(x, 2);
  return sin(M_PI * (fabs(near_zero) > 0.5 ? copysign(1, near_zero) - near_zero : near_zero));
}

}  // namespace emulator

// Some releases of the C library declare these names too, so ours go by others.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __powf emulator::fast_power
#define __sincosf emulated_sincos
#define sincosf emulated_sincos
#define sincos emulated_sincos
#define rsqrt emulated_rsqrt
#define rsqrtf emulated_rsqrtf
#define sinpi emulated_sinpi
#define sinpif emulated_sinpif
#define cospi emulated_cospi
#define cospif emulated_cospif

#define BOTH_PRECISIONS(NAME, RESULT)                                 \
  inline double NAME(double x) { return RESULT; }                     \
  inline float NAME##f(float narrow) { return NAME(double(narrow)); } \
  inline float NAME(float x) { return NAME##f(x); }
BOTH_PRECISIONS(emulated_rsqrt, 1 / sqrt(x))
BOTH_PRECISIONS(erfinv, emulator::inverse_erf(x))
BOTH_PRECISIONS(rcbrt, 1 / cbrt(x))
BOTH_PRECISIONS(normcdf, erfc(-x* M_SQRT1_2) / 2)
BOTH_PRECISIONS(emulated_sinpi, emulator::sine_of_half_turns(x))
BOTH_PRECISIONS(emulated_cospi, emulator::sine_of_half_turns(0.5 - fabs(remainder(x, 2))))
#undef BOTH_PRECISIONS

// Unlike the C library's, its stores are checked.
template <typename T>
void emulated_sincos(std::common_type_t<T> x, T* sine, T* cosine) {
  *sine = sin(x), *cosine = cos(x);
}

template <typename T>
void sincospi(std::common_type_t<T> x, T* sine, T* cosine) {
  *sine = sinpi(x), *cosine = cospi(x);
}
#define sincospif sincospi

inline float pow(float x, int n) { return powf(x, n); }
inline float rhypotf(float x, float y) { return 1 / hypot(double(x), double(y)); }
inline float norm3df(float x, float y, float z) { return hypot(hypot(double(x), y), z); }
inline float fdividef(float x, float y) { return x / y; }
// A GPU multiplies by the reciprocal, which is zero for the largest divisors.
inline float __fdividef(float x, float y) { return x / (fabsf(y) > 0x1p126f ? y * INFINITY : y); }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

#define ROUNDED_TO_NEAREST(LETTER, T)                     \
  inline T __##LETTER##add_rn(T x, T y) { return x + y; } \
  inline T __##LETTER##sub_rn(T x, T y) { return x - y; } \
  inline T __##LETTER##mul_rn(T x, T y) { return x * y; } \
  inline T __##LETTER##div_rn(T x, T y) { return x / y; } \
  inline T __##LETTER##rcp_rn(T x) { return 1 / x; }      \
  inline T __##LETTER##sqrt_rn(T x) { return sqrt(x); }
ROUNDED_TO_NEAREST(f, float)
ROUNDED_TO_NEAREST(d, double)
#undef ROUNDED_TO_NEAREST

// Overloads and not templates, so that a user's own templates of these names are no rivals.
#define INTEGER_EXTREMES(A, B, T)                              \
  inline T min(A a, B b) { return (T)a < (T)b ? (T)a : (T)b; } \
  inline T max(A a, B b) { return (T)a < (T)b ? (T)b : (T)a; }
#define EXTREMES(T)                           \
  INTEGER_EXTREMES(T, T, T)                   \
  INTEGER_EXTREMES(T, unsigned T, unsigned T) \
  INTEGER_EXTREMES(unsigned T, T, unsigned T) \
  INTEGER_EXTREMES(unsigned T, unsigned T, unsigned T)
EXTREMES(int)
EXTREMES(long)
EXTREMES(long long)
#define FLOAT_EXTREMES(A, B, T)                       \
  inline T min(A a, B b) { return fmin(T(a), T(b)); } \
  inline T max(A a, B b) { return fmax(T(a), T(b)); }
FLOAT_EXTREMES(float, float, float)
FLOAT_EXTREMES(float, double, double)
FLOAT_EXTREMES(double, float, double)
FLOAT_EXTREMES(double, double, double)
#undef FLOAT_EXTREMES
#undef EXTREMES
#undef INTEGER_EXTREMES
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

#define REINTERPRETS(FROM_NAME, FROM, TO_NAME, TO)                                    \
  inline TO __##FROM_NAME##_as_##TO_NAME(FROM x) { return emulator::bits_as<TO>(x); } \
  inline FROM __##TO_NAME##_as_##FROM_NAME(TO x) { return emulator::bits_as<FROM>(x); }
REINTERPRETS(float, float, int, int)
REINTERPRETS(float, float, uint, unsigned)
REINTERPRETS(double, double, longlong, long long)
#undef REINTERPRETS
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }

inline double __hiloint2double(int high, int low) {
  return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}

// Calls MACRO for each of CUDA's rounding modes, with its suffix and its letter.
#define EMULATOR_EACH_MODE(MACRO, ...) \
  MACRO(rn, 'n', __VA_ARGS__)          \
  MACRO(rz, 'z', __VA_ARGS__) MACRO(ru, 'u', __VA_ARGS__) MACRO(rd, 'd', __VA_ARGS__)
#define EMULATOR_TO_INTEGER(SUFFIX, MODE, FROM_NAME, FROM, VIA, NAME, INTEGER) \
  inline INTEGER __##FROM_NAME##2##NAME##_##SUFFIX(FROM x) {                   \
    return emulator::to_integer<INTEGER>(VIA(x), MODE);                        \
  }
#define CONVERSIONS(NAME, INTEGER)                                               \
  EMULATOR_EACH_MODE(EMULATOR_TO_INTEGER, float, float, float, NAME, INTEGER)    \
  EMULATOR_EACH_MODE(EMULATOR_TO_INTEGER, double, double, double, NAME, INTEGER) \
  inline float __##NAME##2float_rn(INTEGER x) { return x; }                      \
  inline double __##NAME##2double_rn(INTEGER x) { return x; }
CONVERSIONS(int, int)
CONVERSIONS(uint, unsigned)
CONVERSIONS(ll, long long)
CONVERSIONS(ull, unsigned long long)
#undef CONVERSIONS
inline float __double2float_rn(double x) { return x; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}

inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mul24(unsigned a, unsigned b) { return (int(a << 8) >> 8) * (int(b << 8) >> 8); }
inline unsigned __sad(int a, int b, unsigned c) { return max(a, b) - min(a, b) + c; }
inline unsigned __usad(unsigned a, unsigned b, unsigned c) { return max(a, b) - min(a, b) + c; }

// The means of two integers. Without its own overload, __hadd would add them as halves.
inline int __hadd(int a, int b) { return (long(a) + b) >> 1; }
inline int __rhadd(int a, int b) { return (long(a) + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (long(a) + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (long(a) + b + 1) >> 1; }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift % 32) >> 32;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int n = 0; n < 4; ++n) result |= (bytes >> 8 * (selector >> 4 * n & 7) & 0xff) << 8 * n;
  return result;
}

#define DOT_PRODUCT(T, BYTE)                                                \
  inline T __dp4a(T a, T b, T sum) {                                        \
    for (int n = 0; n < 32; n += 8) sum += (BYTE)(a >> n) * (BYTE)(b >> n); \
    return sum;                                                             \
  }
DOT_PRODUCT(int, signed char)
DOT_PRODUCT(unsigned, unsigned char)
#undef DOT_PRODUCT
