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
#define OPERATOR(NAME, SIGN)                                                 \
  BINARY(NAME, , a SIGN b)                                                   \
  BINARY(NAME, _rn, a SIGN b)                                                \
  BINARY(NAME, _sat, __saturatef(HALF(a SIGN b)))                            \
  inline HALF operator SIGN(HALF a, HALF b) { return __h##NAME(a, b); }      \
  inline PAIR operator SIGN(PAIR a, PAIR b) { return __h##NAME##2(a, b); }   \
  inline HALF& operator SIGN## = (HALF & a, HALF b) { return a = a SIGN b; } \
  inline PAIR& operator SIGN## = (PAIR & a, PAIR b) { return a = a SIGN b; }
OPERATOR(add, +)
OPERATOR(sub, -)
OPERATOR(mul, *)
OPERATOR(div, /)
BINARY(max, , emulator::larger(a, b))
BINARY(min, , -emulator::larger(-a, -b))
BINARY(max, _nan, a != a || b != b ? NAN : emulator::larger(a, b))
BINARY(min, _nan, a != a || b != b ? NAN : -emulator::larger(-a, -b))
inline PAIR __h2div(PAIR a, PAIR b) { return a / b; }
inline HALF operator-(HALF x) { return __hneg(x); }
inline PAIR operator-(PAIR x) { return __hneg2(x); }
inline HALF operator+(HALF x) { return x; }
inline HALF& operator++(HALF& x) { return x += 1; }
inline HALF& operator--(HALF& x) { return x -= 1; }
inline HALF operator++(HALF& x, int) { return std::exchange(x, x + HALF(1)); }
inline HALF operator--(HALF& x, int) { return std::exchange(x, x - HALF(1)); }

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
inline int __hisinf(HALF x) { return isinf(float(x)) ? (float(x) < 0 ? -1 : 1) : 0; }

#define TEST(NAME, RESULT)                                                                        \
  inline bool __h##NAME(HALF a, HALF b) { return RESULT; }                                        \
  inline PAIR __h##NAME##2(PAIR a, PAIR b) { return {__h##NAME(a.x, b.x), __h##NAME(a.y, b.y)}; } \
  inline bool __hb##NAME##2(PAIR a, PAIR b) { return __h##NAME(a.x, b.x) && __h##NAME(a.y, b.y); }
// With a NaN, each is false, and true with the suffix u.
#define COMPARISON(NAME, SIGN)                                        \
  TEST(NAME, !__hisnan(a) && !__hisnan(b) && float(a) SIGN float(b))  \
  TEST(NAME##u, __hisnan(a) || __hisnan(b) || float(a) SIGN float(b)) \
  inline bool operator SIGN(HALF a, HALF b) { return float(a) SIGN float(b); }
COMPARISON(eq, ==)
COMPARISON(ne, !=)
COMPARISON(lt, <)
COMPARISON(le, <=)
COMPARISON(gt, >)
COMPARISON(ge, >=)
inline bool operator==(PAIR a, PAIR b) { return __hbeq2(a, b); }
inline bool operator!=(PAIR a, PAIR b) { return __hbneu2(a, b); }

EMULATOR_ATOMIC(atomicAdd, HALF, update, old + value)
EMULATOR_ATOMIC(atomicAdd, PAIR, update, old + value)

#undef COMPARISON
#undef TEST
#undef FUSED
#undef OPERATOR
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
