// The gamma distribution, and those that are made from it.
#pragma once

#include "noise.cuh"

// Every rejection loop ends after so many attempts, so that NaN cannot hang it. With valid
// parameters, under 2^-100 of the draws get that far.
constexpr int MOST_ATTEMPTS = 128;

template <typename T>
struct Gammas : Math<> {
  using Bits = typename Noise<T>::Bits;

  static INLINE T gamma(Stream stream, T shape, T rate) {
    const Draw drawn = draw(stream, shape);
    return drawn.decay ? exp(logarithm(drawn, shape) - log(rate)) : drawn.base / rate;
  }

  // It is finite, so that a softmax can turn a row of these into a Dirichlet draw.
  static INLINE T log_gamma(Stream stream, T shape) {
    return maximum(logarithm(draw(stream, shape), shape), T(sizeof(T) == 4 ? -0x1p127 : -0x1p1023));
  }

  static INLINE T beta(Stream stream, T first, T second) {
    const T odds = quotient(stream, second, first, false), share = 1 / (1 + odds);
    return odds < 1 ? 1 - odds * share : share;  // The share alone would skip numbers near 1.
  }

  static INLINE T f(Stream stream, T top, T bottom) {
    return quotient(stream, top / 2, bottom / 2, true);
  }

  static INLINE T student_t(Stream stream, T df) {
    const auto words = stream.next<Bits>();
    const T normal = normal_pair(words[0], words[1]).re;
    const Draw drawn = draw(stream, df / 2);
    const T size = fabs(normal) * sqrt(df / 2 / drawn.base);
    return copysign(drawn.decay ? exp(log(size) + drawn.decay / df) : size, normal);
  }

 private:
  // It stands for base * exp(-decay / shape), which underflows often if the shape is small.
  struct Draw {
    T base, decay;
  };

  static INLINE T logarithm(Draw drawn, T shape) { return log(drawn.base) - drawn.decay / shape; }

  // One draw over another, each first divided by its shape if `normalised`.
  static INLINE T quotient(Stream& stream, T upper, T lower, bool normalised) {
    const Draw top = draw(stream, upper), bottom = draw(stream, lower);
    if (!top.decay && !bottom.decay) {
      return normalised ? top.base / upper / (bottom.base / lower) : top.base / bottom.base;
    }
    // Both exponents may be infinite, but not before their difference is divided by `least`.
    const T least = minimum(upper, lower);
    const T decay = (top.decay * (least / upper) - bottom.decay * (least / lower)) / least;
    const T scale = normalised ? log(lower) - log(upper) : 0;
    return exp(log(top.base) - log(bottom.base) + scale - decay);
  }

  // Marsaglia and Tsang (2000). Below 1, a draw for shape + 1 is multiplied by u^(1 / shape).
  static INLINE Draw draw(Stream& stream, T shape) {
    const T d = shape + (shape < 1 ? T(2) / 3 : T(-1) / 3), c = rsqrt(d) / 3;
    Draw drawn = {d, 0};
#pragma unroll 1
    for (int attempt = 0; attempt < MOST_ATTEMPTS; ++attempt) {
      const auto words = four_words(stream);
      const T t = c * normal_pair(words[0], words[1]).re;
      if (t <= -1 || exponential(words[2]) < d * (3 * shortfall(t))) continue;
      // Each form of d (1 + t)^3 would lose digits in the other's range.
      drawn.base = t < T(-0.25) ? d * (1 + t) * (1 + t) * (1 + t) : d + d * t * (3 + t * (3 + t));
      drawn.decay = shape < 1 ? exponential(words[3]) : 0;
      break;
    }
    return drawn;
  }

  // How far log(1 + t) lies below its cubic. The usual test for acceptance reduces to this, and as
  // usually written it cancels for a large shape.
  static INLINE T shortfall(T t) {
    if (fabs(t) > T(0.0625)) return t * (1 + t * (t * (T(1) / 3) - T(0.5))) - log1p(t);
    constexpr int LAST = sizeof(T) == 4 ? 8 : 15;
    T series = 0;
#pragma unroll
    for (int n = LAST; n >= 4; --n) series = T(1) / n - t * series;
    return t * t * t * t * series;
  }

  static INLINE Array<Bits, 4> four_words(Stream& stream) {
    const auto first = stream.next<Bits>();
    if constexpr (sizeof(Bits) == 4) {
      return first;
    } else {
      const auto second = stream.next<Bits>();
      return {{first[0], first[1], second[0], second[1]}};
    }
  }
};
