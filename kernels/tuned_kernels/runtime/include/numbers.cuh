// The element types of tensors, and `convert`, which rounds between them as PyTorch does.
#pragma once

#include "base.cuh"

// A stored bool. Any non-zero byte is true, which C++'s own bool does not promise.
struct Bool {
  u8 bits;
};

// A float narrower than 32 bits. It is only stored: arithmetic happens in float.
template <typename Bits, int EXPONENT, int MANTISSA, bool HAS_INFINITY = true>
struct SmallFloat {
  Bits bits;

  static constexpr u32 SIGN = 1u << (EXPONENT + MANTISSA);
  static constexpr u32 NOT_A_NUMBER = SIGN - 1;
  // Where overflow lands: on infinity, or else on the largest number.
  static constexpr u32 LIMIT = HAS_INFINITY ? SIGN - (1u << MANTISSA) : SIGN - 2;
  static constexpr u32 REBIAS = 128 - (1u << (EXPONENT - 1));
  static constexpr int DROPPED = 23 - MANTISSA;

  INLINE float to_float() const {
    const u32 sign = (bits & SIGN) << (31 - EXPONENT - MANTISSA);
    const u32 magnitude = bits & (SIGN - 1);
    if (magnitude > LIMIT) return bit_cast<float>(sign | 0x7fc00000u);
    if (HAS_INFINITY && magnitude == LIMIT) return bit_cast<float>(sign | 0x7f800000u);
    // Scaling by a power of two moves the exponent and normalises subnormals in one step.
    return bit_cast<float>(sign | magnitude << DROPPED) * bit_cast<float>((127 + REBIAS) << 23);
  }

  static INLINE SmallFloat nearest(float value) {
    const u32 sign = bit_cast<u32>(value) >> 31 ? SIGN : 0;
    const u32 wide = bit_cast<u32>(value) & 0x7fffffffu;
    if (wide > 0x7f800000u) return {Bits(sign | NOT_A_NUMBER)};
    if (wide < (REBIAS + 1) << 23) {
      // Adding a number whose last place is our subnormal step makes the hardware round to it.
      constexpr u32 ANCHOR = (REBIAS + 1 + DROPPED) << 23;
      return {
          Bits(sign | (bit_cast<u32>(bit_cast<float>(wide) + bit_cast<float>(ANCHOR)) - ANCHOR))};
    }
    const u32 rebiased = wide - (REBIAS << 23);
    const u32 to_even = (1u << (DROPPED - 1)) - 1 + (rebiased >> DROPPED & 1);
    const u32 magnitude = (rebiased + to_even) >> DROPPED;
    return {Bits(sign | (magnitude < LIMIT ? magnitude : LIMIT))};
  }
};

using Half = SmallFloat<u16, 5, 10>;
using BFloat16 = SmallFloat<u16, 8, 7>;
using Float8E5M2 = SmallFloat<u8, 5, 2>;
using Float8E4M3 = SmallFloat<u8, 4, 3, false>;

template <typename T>
struct alignas(2 * sizeof(T)) Complex {
  using Part = T;
  T re, im;
};

template <typename T>
constexpr bool is_complex = false;
template <typename T>
constexpr bool is_complex<Complex<T>> = true;

template <typename T>
constexpr bool is_float = same_type<T, float> || same_type<T, double>;

template <typename T>
constexpr bool is_small_float = false;
template <typename Bits, int EXPONENT, int MANTISSA, bool HAS_INFINITY>
constexpr bool is_small_float<SmallFloat<Bits, EXPONENT, MANTISSA, HAS_INFINITY>> = true;

template <typename T>
INLINE Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

template <typename T>
INLINE Complex<T> operator-(Complex<T> a, Complex<T> b) {
  return {a.re - b.re, a.im - b.im};
}

template <typename T>
INLINE Complex<T> operator-(Complex<T> a) {
  return {-a.re, -a.im};
}

template <typename T>
INLINE bool operator==(Complex<T> a, Complex<T> b) {
  return a.re == b.re && a.im == b.im;
}

template <typename T>
INLINE bool operator!=(Complex<T> a, Complex<T> b) {
  return !(a == b);
}

template <typename T>
INLINE Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <typename Small>
INLINE float small_to_float(Small value) {
#ifdef __CUDA_ARCH__
  if constexpr (same_type<Small, Half>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  }
#endif
#if __CUDA_ARCH__ >= 890
  if constexpr (same_type<Small, Float8E4M3>) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(value.bits)));
    return small_to_float(Half{u16(halves)});
  }
#endif
  // These two are the upper halves of wider types.
  if constexpr (same_type<Small, Float8E5M2>) return small_to_float(Half{u16(value.bits << 8)});
  if constexpr (same_type<Small, BFloat16>) return bit_cast<float>(u32(value.bits) << 16);
  return value.to_float();
}

template <typename Small>
INLINE Small float_to_small(float value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Small) == 2) {
    u16 bits;
    if constexpr (same_type<Small, Half>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    } else {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    }
    return {bits};
  }
#endif
#if __CUDA_ARCH__ >= 890
  if constexpr (sizeof(Small) == 1) {
    u16 pair;
    if constexpr (same_type<Small, Float8E4M3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
      pair += fabsf(value) >= 61440.0f;  // The instruction stops one step short of infinity.
    }
    return {u8(pair)};
  }
#endif
  return Small::nearest(value);
}

template <typename To, typename From>
INLINE To convert(From value) {
  if constexpr (same_type<To, From>) {
    return value;
  } else if constexpr (same_type<From, Bool>) {
    return convert<To>(value.bits != 0);
  } else if constexpr (same_type<To, Bool>) {
    return {u8(convert<bool>(value))};
  } else if constexpr (is_small_float<From>) {
    return convert<To>(small_to_float(value));
  } else if constexpr (is_complex<From> && is_complex<To>) {
    return {convert<typename To::Part>(value.re), convert<typename To::Part>(value.im)};
  } else if constexpr (is_complex<From> && same_type<To, bool>) {
    return convert<bool>(value.re) || convert<bool>(value.im);
  } else if constexpr (is_complex<From>) {
    return convert<To>(value.re);
  } else if constexpr (is_complex<To>) {
    return {convert<typename To::Part>(value), {}};
  } else if constexpr (is_small_float<To>) {
    return float_to_small<To>(static_cast<float>(value));
  } else if constexpr (is_float<From> && same_type<To, u8>) {
    return u8(i64(value));  // PyTorch wraps negative floats, where a GPU's own cast gives zero.
  } else {
    return static_cast<To>(value);
  }
}

template <typename T>
INLINE T negate(T value) {
  if constexpr (is_complex<T>) {
    return {negate(value.re), negate(value.im)};
  } else if constexpr (is_small_float<T>) {
    value.bits ^= T::SIGN;
    return value;
  } else {
    return -value;
  }
}
