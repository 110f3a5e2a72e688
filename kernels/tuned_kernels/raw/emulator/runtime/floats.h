// Conversions for the float formats that the CPU lacks, laid out as IEEE 754's are.
#pragma once

#include <math.h>

namespace emulator {

unsigned narrow(double value, int exponent_bits, int fraction_bits, char mode) {
  const int width = exponent_bits + fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const unsigned infinity = ((1u << exponent_bits) - 1) << fraction_bits;
  if (isnan(value)) return (1u << width) - 1;
  const bool is_negative = signbit(value);
  const unsigned sign = unsigned(is_negative) << width;
  if (value == 0 || isinf(value)) return sign | (value == 0 ? 0 : infinity);

  const bool is_outwards = mode == (is_negative ? 'd' : 'u');
  const int exponent = fmax(ilogb(value), 1 - bias);
  const double steps = ldexp(fabs(value), fraction_bits - exponent);
  const double whole = mode == 'n' ? rint(steps) : is_outwards ? ceil(steps) : floor(steps);
  // The leading bit of `whole` carries into the exponent.
  const double bits = ldexp(exponent + bias - 1, fraction_bits) + whole;
  if (bits < infinity) return sign | unsigned(bits);
  return sign | (mode == 'n' || is_outwards ? infinity : infinity - 1);
}

float widen(unsigned bits, int exponent_bits, int fraction_bits) {
  const int most = (1 << exponent_bits) - 1, exponent = bits >> fraction_bits & most;
  const unsigned leading = 1u << fraction_bits, fraction = bits & (leading - 1);
  const int scale = (exponent ? exponent : 1) - most / 2 - fraction_bits;
  const float size = exponent < most ? ldexpf(fraction + (exponent ? leading : 0), scale)
                     : fraction      ? NAN
                                     : INFINITY;
  return bits >> (exponent_bits + fraction_bits) & 1 ? -size : size;
}

}  // namespace emulator
