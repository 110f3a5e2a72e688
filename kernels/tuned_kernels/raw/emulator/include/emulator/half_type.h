// A 16-bit float type, its pair, and their functions. `cuda_fp16.h` and `cuda_bf16.h` each define
// the names that differ, and include this. Arithmetic is done in double and rounded once.

#define JOIN_EXPANDED(A, B, C, D) A##B##C##D
#define JOIN(A, B, C, D) JOIN_EXPANDED(A, B, C, D)
#define PAIR JOIN(HALF, 2, , )
#define RAW JOIN(HALF, _raw, , )
#define FROM(SOURCE, SUFFIX) JOIN(__, SOURCE, WORD, SUFFIX)  // Such as __float2half_rn.
#define TO(TARGET) JOIN(__, WORD, TARGET, )                  // Such as __half2float.

struct alignas(2) RAW {
  unsigned short x;
};

struct alignas(2) HALF {
  unsigned short __x;

  HALF() = default;
  constexpr HALF(RAW raw) : __x(raw.x) {}
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  HALF(Number x) : __x(emulator_narrow(x, FORMAT, 'n')) {}

  // These are templates so that the type stays trivial.
  template <typename Same, std::enable_if_t<std::is_same_v<Same, HALF>, int> = 0>
  HALF(const volatile Same& other) : __x(other.__x) {}
  template <typename Other, typename = decltype(Other::__x),
            std::enable_if_t<!std::is_same_v<Other, HALF>, int> = 0>
  explicit HALF(const Other& other) : HALF(float(other)) {}

  template <typename Any>
  void operator=(const Any& x) volatile {
    __x = HALF(x).__x;
  }

  template <typename Any, typename = std::enable_if_t<!std::is_same_v<Any, HALF>>>
  HALF& operator=(const Any& x) {
    return *this = HALF(x);
  }

  operator float() const { return emulator_widen(__x, FORMAT); }
  operator float() const volatile { return emulator_widen(__x, FORMAT); }
  operator RAW() const { return {__x}; }
};

struct alignas(4) JOIN(HALF, 2_raw, , ) {
  unsigned short x, y;
};

struct alignas(4) PAIR {
  HALF x, y;

  PAIR() = default;
  constexpr PAIR(HALF x, HALF y) : x(x), y(y) {}
  constexpr PAIR(JOIN(HALF, 2_raw, , ) raw) : x(RAW{raw.x}), y(RAW{raw.y}) {}
  operator JOIN(HALF, 2_raw, , )() const { return {x.__x, y.__x}; }
};

inline float TO(2float)(HALF x) { return x; }
inline HALF FROM(float2, )(float x) { return x; }
inline HALF FROM(double2, )(double x) { return x; }
inline HALF FROM(short_as_, )(short bits) { return RAW{(unsigned short)bits}; }
inline HALF FROM(ushort_as_, )(unsigned short bits) { return RAW{bits}; }
inline short TO(_as_short)(HALF x) { return x.__x; }
inline unsigned short TO(_as_ushort)(HALF x) { return x.__x; }

#define FROM_NUMBER(SUFFIX, MODE, SOURCE, T)                      \
  inline HALF FROM(SOURCE##2, _##SUFFIX)(T x) {                   \
    return RAW{(unsigned short)emulator_narrow(x, FORMAT, MODE)}; \
  }
#define INTEGER_CONVERSIONS(NAME, T)       \
  EMULATOR_EACH_MODE(FROM_NUMBER, NAME, T) \
  EMULATOR_EACH_MODE(EMULATOR_TO_INTEGER, WORD, HALF, float, NAME, T)
EMULATOR_EACH_MODE(FROM_NUMBER, float, float)
INTEGER_CONVERSIONS(short, short)
INTEGER_CONVERSIONS(ushort, unsigned short)
INTEGER_CONVERSIONS(int, int)
INTEGER_CONVERSIONS(uint, unsigned)
INTEGER_CONVERSIONS(ll, long long)
INTEGER_CONVERSIONS(ull, unsigned long long)

inline PAIR JOIN(make_, WORD, 2, )(HALF x, HALF y) { return {x, y}; }
inline PAIR FROM(halves2, 2)(HALF x, HALF y) { return {x, y}; }
inline PAIR FROM(floats2, 2_rn)(float x, float y) { return {x, y}; }
inline PAIR FROM(float2, 2_rn)(float x) { return {x, x}; }
inline PAIR FROM(float22, 2_rn)(float2 both) { return {both.x, both.y}; }
inline PAIR TO(JOIN(2, WORD, 2, ))(HALF x) { return {x, x}; }
inline float2 TO(22float2)(PAIR pair) { return {pair.x, pair.y}; }
inline float __low2float(PAIR pair) { return pair.x; }
inline float __high2float(PAIR pair) { return pair.y; }
inline HALF FROM(low2, )(PAIR pair) { return pair.x; }
inline HALF FROM(high2, )(PAIR pair) { return pair.y; }
inline PAIR FROM(low2, 2)(PAIR pair) { return {pair.x, pair.x}; }
inline PAIR FROM(high2, 2)(PAIR pair) { return {pair.y, pair.y}; }
inline PAIR FROM(lows2, 2)(PAIR a, PAIR b) { return {a.x, b.x}; }
inline PAIR FROM(highs2, 2)(PAIR a, PAIR b) { return {a.y, b.y}; }
inline PAIR __lowhigh2highlow(PAIR pair) { return {pair.y, pair.x}; }

#define UNARY(NAME, PAIR_NAME, RESULT) \
  inline HALF NAME(HALF given) {       \
    const double x = float(given);     \
    return RESULT;                     \
  }                                    \
  inline PAIR PAIR_NAME(PAIR pair) { return {NAME(pair.x), NAME(pair.y)}; }
#define FUNCTION(NAME) UNARY(h##NAME, h2##NAME, NAME(x))
FUNCTION(ceil)
FUNCTION(floor)
FUNCTION(rint)
FUNCTION(trunc)
FUNCTION(sqrt)
FUNCTION(rsqrt)
FUNCTION(exp)
FUNCTION(exp2)
FUNCTION(exp10)
FUNCTION(log)
FUNCTION(log2)
FUNCTION(log10)
FUNCTION(sin)
FUNCTION(cos)
FUNCTION(tanh)
UNARY(htanh_approx, h2tanh_approx, tanh(x))
UNARY(hrcp, h2rcp, 1 / x)
UNARY(__habs, __habs2, fabs(x))
UNARY(__hneg, __hneg2, -x)
#define BINARY(NAME, SUFFIX, RESULT)                                   \
  inline HALF __h##NAME##SUFFIX(HALF first, HALF second) {             \
    const double a = float(first), b = float(second);                  \
    return RESULT;                                                     \
  }                                                                    \
  inline PAIR __h##NAME##2##SUFFIX(PAIR a, PAIR b) {                   \
    return {__h##NAME##SUFFIX(a.x, b.x), __h##NAME##SUFFIX(a.y, b.y)}; \
  }
#define ARITHMETIC(NAME, SIGN) \
  BINARY(NAME, , a SIGN b)     \
  BINARY(NAME, _rn, a SIGN b)  \
  BINARY(NAME, _sat, __saturatef(HALF(a SIGN b)))
ARITHMETIC(add, +)
ARITHMETIC(sub, -)
ARITHMETIC(mul, *)
ARITHMETIC(div, /)
BINARY(max, , fmax(a, b))
BINARY(min, , fmin(a, b))
BINARY(max, _nan, a != a || b != b ? NAN : fmax(a, b))
BINARY(min, _nan, a != a || b != b ? NAN : fmin(a, b))
inline PAIR __h2div(PAIR a, PAIR b) { return __hdiv2(a, b); }

#define FUSED(SUFFIX, RESULT)                                              \
  inline HALF __hfma##SUFFIX(HALF a, HALF b, HALF c) {                     \
    const float x = HALF(double(float(a)) * float(b) + float(c));          \
    return RESULT;                                                         \
  }                                                                        \
  inline PAIR __hfma2##SUFFIX(PAIR a, PAIR b, PAIR c) {                    \
    return {__hfma##SUFFIX(a.x, b.x, c.x), __hfma##SUFFIX(a.y, b.y, c.y)}; \
  }
FUSED(, x)
FUSED(_sat, __saturatef(x))
FUSED(_relu, x < 0 ? 0 : x)

inline bool __hisnan(HALF x) { return isnan(float(x)); }
inline PAIR __hisnan2(PAIR pair) { return {__hisnan(pair.x), __hisnan(pair.y)}; }
inline int __hisinf(HALF x) { return isinf(float(x)) ? (float(x) < 0 ? -1 : 1) : 0; }

#define TEST(NAME, RESULT)                                                                         \
  inline bool __h##NAME(HALF a, HALF b) { return RESULT; }                                         \
  inline PAIR __h##NAME##2(PAIR a, PAIR b) { return {__h##NAME(a.x, b.x), __h##NAME(a.y, b.y)}; }  \
  inline bool __hb##NAME##2(PAIR a, PAIR b) { return __h##NAME(a.x, b.x) && __h##NAME(a.y, b.y); } \
  inline unsigned __h##NAME##2_mask(PAIR a, PAIR b) {                                              \
    return __h##NAME(a.x, b.x) * 0xffffu | __h##NAME(a.y, b.y) * 0xffff0000u;                      \
  }
// With a NaN, each is false, and true with the suffix u.
#define COMPARISON(NAME, SIGN)                                       \
  TEST(NAME, !__hisnan(a) && !__hisnan(b) && float(a) SIGN float(b)) \
  TEST(NAME##u, __hisnan(a) || __hisnan(b) || float(a) SIGN float(b))
COMPARISON(eq, ==)
COMPARISON(ne, !=)
COMPARISON(lt, <)
COMPARISON(le, <=)
COMPARISON(gt, >)
COMPARISON(ge, >=)

#define OPERATOR(T, SIGN, NAME)                           \
  inline T operator SIGN(T a, T b) { return NAME(a, b); } \
  inline T& operator SIGN## = (T & a, T b) { return a = NAME(a, b); }
// END ends the names of T's functions, and ALL starts those of its comparisons.
#define OPERATORS(T, END, ALL, ONE)                                    \
  OPERATOR(T, +, __hadd##END)                                          \
  OPERATOR(T, -, __hsub##END)                                          \
  OPERATOR(T, *, __hmul##END)                                          \
  OPERATOR(T, /, __hdiv##END)                                          \
  inline T operator-(T x) { return __hneg##END(x); }                   \
  inline T operator+(T x) { return x; }                                \
  inline T& operator++(T& x) { return x += ONE; }                      \
  inline T& operator--(T& x) { return x -= ONE; }                      \
  inline T operator++(T& x, int) { return std::exchange(x, x + ONE); } \
  inline T operator--(T& x, int) { return std::exchange(x, x - ONE); } \
  inline bool operator==(T a, T b) { return ALL##eq##END(a, b); }      \
  inline bool operator!=(T a, T b) { return ALL##neu##END(a, b); }     \
  inline bool operator<(T a, T b) { return ALL##lt##END(a, b); }       \
  inline bool operator<=(T a, T b) { return ALL##le##END(a, b); }      \
  inline bool operator>(T a, T b) { return ALL##gt##END(a, b); }       \
  inline bool operator>=(T a, T b) { return ALL##ge##END(a, b); }
#ifndef NO_OPERATORS
OPERATORS(HALF, , __h, HALF(1))
#endif
#ifndef NO_PAIR_OPERATORS
OPERATORS(PAIR, 2, __hb, PAIR(1, 1))
#endif

EMULATOR_ATOMIC(atomicAdd, HALF, update, __hadd(old, value))
EMULATOR_ATOMIC(atomicAdd, PAIR, update, __hadd2(old, value))

#undef NO_PAIR_OPERATORS
#undef NO_OPERATORS
#undef OPERATORS
#undef OPERATOR
#undef COMPARISON
#undef TEST
#undef FUSED
#undef ARITHMETIC
#undef BINARY
#undef FUNCTION
#undef UNARY
#undef INTEGER_CONVERSIONS
#undef FROM_NUMBER
#undef TO
#undef FROM
#undef RAW
#undef PAIR
#undef JOIN
#undef JOIN_EXPANDED
#undef FORMAT
#undef WORD
#undef HALF
