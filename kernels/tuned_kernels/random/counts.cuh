// The Poisson and binomial distributions. A mean below 10 is drawn by inversion, and a larger one
// by Hörmann's transformed rejection (1993), whose cost does not grow with it.
#pragma once

#include "../special/stirling.cuh"
#include "gammas.cuh"

template <typename T>
struct Counts : Math<> {
  static INLINE T poisson(Stream stream, T rate) {
    if (rate != rate) return rate;
    if (rate < 10) return invert(stream, exp(-rate), [&](T k) { return rate / (k + 1); });
    const T b = 0.931 + 2.53 * sqrt(rate);
    const Hat hat = {-0.059 + 0.02483 * b, b, rate + 0.43, 0.9277 - 3.6224 / (b - 2)};
    return reject(stream, hat, [&](T k, T height) {
      const T scale = 1.1239 + 1.1328 / (b - 3.4);
      return log(height * scale) <= Stirling<T>::log_poisson(k, rate);
    });
  }

  static INLINE T binomial(Stream stream, T count, T chance) {
    if (count + chance != count + chance) return count + chance;
    const T rarer = rare_binomial(stream, count, chance > 0.5 ? 1 - chance : chance);
    return chance > 0.5 ? count - rarer : rarer;
  }

 private:
  // Candidates are floor((2 a / (1/2 - |u|) + b) u + centre). Most of those whose second number is
  // below `sure` are taken with no test.
  struct Hat {
    T a, b, centre, sure;
  };

  static INLINE T rare_binomial(Stream stream, T n, T p) {
    const T mean = n * p, odds = p / (1 - p);
    if (mean < 10) {
      return invert(stream, exp(n * log1p(-p)), [&](T k) { return odds * (n - k) / (k + 1); });
    }
    const T spread = sqrt(mean * (1 - p)), b = 1.15 + 2.53 * spread;
    const Hat hat = {-0.0873 + 0.0248 * b + 0.01 * p, b, mean + 0.5, 0.92 - 4.2 / b};
    return reject(stream, hat, [&](T k, T height) {
      // Two Poisson counts, given their sum, are binomial.
      const auto log_weight = [&](T j) {
        return Stirling<T>::log_poisson(j, mean) +
               Stirling<T>::log_poisson(n - j, n - mean, j - mean);
      };
      const T scale = (2.83 + 5.1 / b) * spread, mode = floor(mean + p);
      return k <= n && log(height * scale) <= log_weight(k) - log_weight(mode);
    });
  }

  // `chance` is that of 0, and `ratio(k)` leads from that of k to the next.
  template <typename Ratio>
  static INLINE T invert(Stream stream, T chance, Ratio ratio) {
    T left = uniform(stream.next<u64>()[0]), k = 0;
    for (; left >= chance; ++k) {
      left -= chance;
      chance *= ratio(k);
      if (chance < 0x1p-64) break;  // Rounding has left the chances' sum short of 1.
    }
    return k;
  }

  template <typename Accepts>
  static INLINE T reject(Stream stream, Hat hat, Accepts accepts) {
#pragma unroll 1
    for (int attempt = 0; attempt < MOST_ATTEMPTS; ++attempt) {
      const auto words = stream.next<u64>();
      const T u = uniform(words[0]) - 0.5, v = 1 - uniform(words[1]), margin = 0.5 - fabs(u);
      const T k = floor((2 * hat.a / margin + hat.b) * u + hat.centre);
      if (margin >= 0.07 && v <= hat.sure) return k;
      if (k >= 0 && accepts(k, v / (hat.a / (margin * margin) + hat.b))) return k;
    }
    return floor(hat.centre);
  }
};
