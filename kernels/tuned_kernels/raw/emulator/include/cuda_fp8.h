// The two 8-bit float types. Converting to one saturates, as CUDA's constructors do.
#pragma once

#include "cuda_bf16.h"

using __nv_fp8_storage_t = unsigned char;

namespace emulator {

template <int FRACTION_BITS, int LARGEST>
struct Float8 {
  __nv_fp8_storage_t __x;

  Float8() = default;

  // e4m3 has numbers where IEEE 754 has infinity, so both formats are read as having a spare bit of
  // exponent. That bit changes the bias, which SCALE undoes.
  static constexpr int EXPONENT_BITS = 8 - FRACTION_BITS;
  static constexpr double SCALE = 1ul << (1 << (EXPONENT_BITS - 2));

  template <typename Number>
  explicit Float8(Number given) {
    const double x = given, size = fmin(fabs(x), LARGEST);
    const unsigned bits = emulator_narrow(size / SCALE, EXPONENT_BITS, FRACTION_BITS, 'n');
    __x = x != x ? 0x7f : bits | signbit(x) << 7;
  }

  template <typename Number, typename = decltype(Number(0.0f))>
  explicit operator Number() const {
    const float size = emulator_widen(__x & 0x7f, EXPONENT_BITS, FRACTION_BITS) * SCALE;
    const float beyond = FRACTION_BITS == 2 && (__x & 3) == 0 ? INFINITY : NAN;
    return copysignf(size > LARGEST ? beyond : size, __x >> 7 ? -1 : 1);
  }
};

}  // namespace emulator

struct __nv_fp8_e4m3 : emulator::Float8<3, 448> {
  using Float8::Float8;
};

struct __nv_fp8_e5m2 : emulator::Float8<2, 57344> {
  using Float8::Float8;
};
