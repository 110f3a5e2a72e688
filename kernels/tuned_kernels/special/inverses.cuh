// The inverses of the incomplete gamma and beta functions. Over log(x) or logit(x), the logarithm
// of either tail is concave, so Newton's method converges on it from any start.
#pragma once

#include "incomplete.cuh"

template <typename T>
struct Inverses : Math<> {
  using Forward = Incomplete<T>;
  using Large = Stirling<double>;

  static OUTLINE double gamma(double a, double share) {
    if (!(is_shape(a) && share >= 0 && share <= 1)) return not_a_number();
    if (share == 0 || share == 1) return share / (1 - share);
    const auto tails = [&](double x) { return Forward::gamma_tails(a, x); };
    const auto density = [&](double x) { return a * exp(Large::log_poisson(a, x)); };
    const auto moved = [](double x, double step) { return x * exp(step); };
    return root(share, a, 0x1.fffffffffffffp1023, tails, density, moved);
  }

  static OUTLINE double beta(double a, double b, double share) {
    const double n = a + b;
    if (!(is_shape(a) && is_shape(b) && is_shape(n) && share >= 0 && share <= 1)) {
      return not_a_number();
    }
    if (share == 0 || share == 1) return share;
    const auto tails = [&](double x) { return Forward::beta_tails(a, b, x); };
    const auto density = [&](double x) {
      const double y = 1 - x, excess = b * x - a * y;
      const double counts =
          Large::log_poisson(a, n * x, excess) + Large::log_poisson(b, n * y, -excess);
      return a / n * b * exp(counts - Large::log_poisson(n, n, 0));
    };
    const auto moved = [](double x, double step) { return x / (x + (1 - x) * exp(-step)); };
    return root(share, a / n, 1, tails, density, moved);
  }

 private:
  static constexpr double TOLERANCE = sizeof(T) == 4 ? 0x1p-24 : 0x1p-40;
  static constexpr int MOST_NEWTON_STEPS = 40;

  static INLINE bool is_shape(double a) { return a > 0 && !is_infinite(a); }
  static INLINE double not_a_number() { return bit_cast<float>(0x7fc00000u); }

  // A step that would leave the bracket, as where a tail underflows, halves the count of doubles
  // in it. So does every late step, which bounds the work.
  template <typename Tails, typename Density, typename Moved>
  static INLINE double root(double share, double x, double high, Tails tails, Density density,
                            Moved moved) {
    if (share < 0x1p-1022) return not_a_number();  // A subnormal tail has too few digits to match.
    const bool is_upper = share > 0.5;
    const double wanted = is_upper ? 1 - share : share;
    double low = 0;
    for (int steps = 0;; ++steps) {
      if (!(x > low && x < high) || steps > MOST_NEWTON_STEPS) {
        const u64 gap = bit_cast<u64>(high) - bit_cast<u64>(low);
        if (gap < 2) return low == 0 ? 0 : high;
        x = bit_cast<double>(bit_cast<u64>(low) + gap / 2);
      }
      const auto both = tails(x);
      const double tail = is_upper ? both.upper : both.lower;
      if (tail != tail) return tail;
      ((tail < wanted) != is_upper ? low : high) = x;
      const double miss = log(wanted / tail);
      x = moved(x, (is_upper ? -miss : miss) * (tail / density(x)));
      if (fabs(miss) < TOLERANCE && x >= low && x <= high) return x;
    }
  }
};
