// A kernel's parameter types as numbers, which `signature.py` reads. It precedes the user's source,
// for NVRTC and for the emulator alike.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace kernels_signature {

// As `_KINDS` lists them.
enum Kind { other, boolean, signed_, unsigned_, floating, half, bfloat16, e4m3, e5m2, pointer };

template <Kind KIND_, unsigned long long BYTES_>
struct Is {
  static constexpr unsigned long long KIND = KIND_, BYTES = BYTES_;
};

template <typename T, bool IS_ENUM = __is_enum(T)>
struct Type : Is<other, 0> {};
template <typename T>
struct Type<T, true> : Type<__underlying_type(T)> {};
template <typename T>
struct Type<T*, false> : Is<pointer, 8> {};

#define KERNELS_TYPE(T, KIND, BYTES) \
  template <>                        \
  struct Type<T, false> : Is<KIND, BYTES> {};
#define KERNELS_INTEGERS(T)                  \
  KERNELS_TYPE(signed T, signed_, sizeof(T)) \
  KERNELS_TYPE(unsigned T, unsigned_, sizeof(T))
KERNELS_INTEGERS(char)
KERNELS_INTEGERS(short)
KERNELS_INTEGERS(int)
KERNELS_INTEGERS(long)
KERNELS_INTEGERS(long long)
KERNELS_TYPE(char, char(-1) < 0 ? signed_ : unsigned_, 1)
KERNELS_TYPE(bool, boolean, 1)
KERNELS_TYPE(float, floating, 4)
KERNELS_TYPE(double, floating, 8)
KERNELS_TYPE(__half, half, 2)
KERNELS_TYPE(__nv_bfloat16, bfloat16, 2)
KERNELS_TYPE(__nv_fp8_e4m3, e4m3, 1)
KERNELS_TYPE(__nv_fp8_e5m2, e5m2, 1)

// A pointer is judged by what it points to, and a pointer to vectors of floats by their elements.
template <typename T>
struct Target : Type<T> {};
template <typename T, decltype(sizeof(0)) SIZE>
struct Target<T[SIZE]> : Target<T> {};
#define KERNELS_VECTOR(T, ELEMENT) \
  template <>                      \
  struct Target<T> : Type<ELEMENT> {};
KERNELS_VECTOR(float2, float)
KERNELS_VECTOR(float3, float)
KERNELS_VECTOR(float4, float)
KERNELS_VECTOR(double2, double)
KERNELS_VECTOR(__half2, __half)
KERNELS_VECTOR(__nv_bfloat162, __nv_bfloat16)

template <typename T>
struct Code {
  static constexpr unsigned long long VALUE = sizeof(T) << 8 | Type<T>::KIND << 1;
};

template <typename T>
struct Plain {
  using Named = T;
};

template <typename T>
Plain<T> without_qualifiers(const volatile T*);

template <typename T>
struct Code<T*> {
  using To = Target<typename decltype(without_qualifiers((T*)nullptr))::Named>;
  static constexpr unsigned long long VALUE = To::BYTES << 8 | To::KIND << 1 | 1;
};

template <unsigned long long... CODES>
struct Codes {
  unsigned long long count = sizeof...(CODES), codes[sizeof...(CODES) + 1] = {CODES...};
};

template <typename... Parameters>
Codes<Code<Parameters>::VALUE...> codes_of(void (*)(Parameters...));

// NVRTC gives its mangled name, which spells the codes out.
template <typename>
__global__ void probe() {}

}  // namespace kernels_signature
