// The Legendre function of the first kind, of any real degree and any whole order.
#pragma once

#include "harmonics.cuh"
#include "hypergeometric.cuh"

template <typename T>
struct Legendre : Precisions {
  static INLINE double of(double order, double degree, double x) {
    if (degree == rint(degree)) return of_whole_degree(order, degree, x);
    return is_valid(order, degree, x) ? by_gauss(order, degree, x) : not_a_number();
  }

  // Alone in a kernel, it takes a quarter of the registers.
  static INLINE double of_whole_degree(double order, double degree, double x) {
    using Whole = Harmonics<T>;
    using Divisor = typename Whole::Divisor;
    const double m = fabs(order), n = degree < 0 ? -1 - degree : degree;
    if (!is_valid(order, degree, x) || -order > n) return not_a_number();
    if (order > n) return 0;
    if (n > Whole::HIGHEST_DEGREE) return not_a_number();
    const auto divisor = order < 0 ? Divisor::upper_factorial : Divisor::lower_factorial;
    const double value = Whole::legendre(n, m, x, divisor);
    return order < 0 && int(m) % 2 ? -value : value;
  }

 private:
  static INLINE bool is_valid(double order, double degree, double x) {
    const bool is_finite = fabs(order) + fabs(degree) < infinity();
    return is_finite && order == rint(order) && (order ? fabs(x) <= 1 : x == x);
  }

  // DLMF 14.3.1 gives the function of order -m, and 14.9.3 leads from there to m.
  static OUTLINE double by_gauss(double order, double degree, double x) {
    const double m = fabs(order);
    const Twofold z = Twofold::sum(0.5, -x / 2), w = Twofold::sum(0.5, x / 2);
    const Twofold next = Twofold::sum(degree, 1);
    Estimate found = Hypergeometric<T>::gauss({-degree, next, m + 1, z, w});
    if (m == 0) return found.rounded();

    using N = Twofold;
    found = found * Estimate::over_gamma<N>(m + 1);
    found = found * Estimate::power<N>(z, m / 2) * Estimate::power<N>(w, -m / 2);
    if (order > 0) {
      const Estimate sign = rint(m / 2) == m / 2 ? 1 : -1;
      found = found * sign * Estimate::over_gamma<N>(next - m) *
              Estimate::over_gamma<N>(next + m).inverse();
    }
    return found.is_within(sizeof(T) == 4 ? 0x1p-24 : 255 * 0x1p-52) ? found.rounded()
                                                                     : not_a_number();
  }
};
