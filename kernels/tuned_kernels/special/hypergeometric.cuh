// 1F1 and 2F1. Methods are tried from the cheapest on, in doubles and then in `Twofold`, until one
// shows that its error is within the bound of a result of type T. If none does, the result is NaN.
#pragma once

#include "hypergeometric_methods.cuh"

template <typename T>
struct Hypergeometric : Precisions {
  using Point = HypergeometricPoint;

  static OUTLINE double confluent(double a, double c, double x) {
    const Point at = {a, 1, c, x, 1};
    if (!is_in_reach(at)) return not_a_number();
    if (has_pole(at)) return infinity();
    if (x == 0) return 1;
    Estimate found = confluent_in<double>(at);
    if (!is_good(found)) found = confluent_in<Twofold>(at);
    return is_good(found) ? found.rounded() : not_a_number();
  }

  static INLINE double gauss(double a, double b, double c, double x) {
    return gauss({a, b, c, x, Twofold::sum(1, -x)}).rounded();
  }

  static OUTLINE Estimate gauss(Point at) {
    if (!is_in_reach(at)) return Estimate::unknown();
    if (at.x.hi == 0) return 1;
    at = by_degree(at);
    if (has_pole(at)) return infinity();
    if (at.w.hi == 0 && !ends(at.a) && (at.c - at.a - at.b).hi <= 0) {
      const Estimate sign = over_gammas<double>(at.a, at.b) * over_gammas<double>(at.c, 1);
      return sign.value * infinity();
    }
    Estimate found = gauss_in<double>(at);
    if (!is_good(found)) found = gauss_in<Twofold>(at);
    return is_good(found) ? found : Estimate::unknown();
  }

 private:
  // It leaves room for the last rounding, and for the factors of a Legendre function.
  static constexpr double TOLERANCE = sizeof(T) == 4 ? 0x1p-25 : 192 * 0x1p-52;

  // In doubles, the bound of a long run of steps would never do for a result that is a double.
  template <typename N>
  static constexpr bool TAKES_STEPS = sizeof(N) > sizeof(T);

  static INLINE bool is_good(Estimate found) { return found.is_within(TOLERANCE); }

  // Whether this parameter ends the series.
  static INLINE bool ends(Twofold a) { return a.hi <= 0 && a.is_whole(); }

  static INLINE bool has_pole(const Point& at) {
    return ends(at.c) && !(ends(at.a) && at.a.hi >= at.c.hi);
  }

  static INLINE bool is_in_reach(const Point& at) {
    return size(at.a) + size(at.b) + size(at.c) < 0x1p130 && size(at.x) < infinity();
  }

  // The same point, where `a` gives the degree if the function is a polynomial.
  static INLINE Point by_degree(Point at) {
    const bool swaps = ends(at.b) && !(ends(at.a) && at.a.hi >= at.b.hi);
    return swaps ? Point{at.b, at.a, at.c, at.x, at.w} : at;
  }

  template <typename N>
  static INLINE Estimate over_gammas(Twofold first, Twofold second) {
    return Estimate::over_gamma<N>(first) * Estimate::over_gamma<N>(second);
  }

  template <typename N>
  static OUTLINE Estimate confluent_in(Point own) {
    using Methods = HypergeometricMethods<Family::confluent, N>;
    // Kummer's transformation. It does not hold for a polynomial that stops short of a pole.
    const Point twin = {own.c - own.a, 1, own.c, -own.x, 1};
    const bool has_twin = !ends(own.c), is_polynomial = ends(own.a) || ends(twin.a);
    const bool twin_leads = !ends(own.a) && (ends(twin.a) || own.x.hi < 0);
    const auto finished = [&](bool is_twin, Estimate found) {
      return is_twin ? found * Estimate::exponential(own.x.hi) : found;
    };
    Estimate found = Estimate::unknown();
    if (!is_polynomial && size(own.x) >= 50 + 4 * size(twin.a - own.a)) {
      found = far_out<N>(own.x.hi < 0 ? twin : own, own.x.hi);
    }
#pragma unroll 1
    for (int turn = 0; turn <= has_twin && !is_good(found); ++turn) {
      const bool is_twin = twin_leads != bool(turn);
      const Point at = is_twin ? twin : own;
      found = finished(is_twin, Methods::by_series(at));
      if (!is_good(found) && ends(at.a)) found = finished(is_twin, Methods::by_degrees(at));
    }
    if constexpr (TAKES_STEPS<N>) {
      const bool is_twin = has_twin && own.x.hi < 0;
      if (!is_good(found)) {
        found = finished(is_twin, Methods::by_steps(is_twin ? twin : own, TOLERANCE));
      }
    }
    return found;
  }

  // DLMF 13.7.2 at the positive `at.x`. If `x` is its negative, this is multiplied by exp(x).
  template <typename N>
  static INLINE Estimate far_out(const Point& at, double x) {
    const auto part = [&](Twofold a, double sign) {
      const Point series = {a, a - at.c + 1, 1, Twofold(sign) / at.x, 1};
      return HypergeometricMethods<Family::asymptotic, N>::by_series(series) *
             Estimate::power<N>(at.x, -a) * Estimate::over_gamma<N>(at.c - a) *
             Estimate::exponential(sign * x > 0 ? x : 0.0);
    };
    const Estimate cosine = Estimate::sine_of_half_turns(at.a + 0.5);
    return (part(at.c - at.a, 1) + part(at.a, -1) * cosine) *
           Estimate::over_gamma<N>(at.c).inverse();
  }

  template <typename N>
  static OUTLINE Estimate gauss_in(Point own) {
    using Methods = HypergeometricMethods<Family::gauss, N>;
    // Pfaff's transformation leads from a negative x to one below 1. It inverts w, which may then
    // be subnormal, so powers are taken of the first.
    const bool is_inverted = own.x.hi < 0;
    const auto power_of_w = [is_inverted, w = own.w](Twofold exponent) {
      return Estimate::power<N>(w, is_inverted ? -exponent : exponent);
    };
    Estimate factor = 1;
    if (is_inverted) {
      if (ends(own.a)) {
        if (const Estimate found = Methods::by_series(own); is_good(found)) return found;
      }
      factor = power_of_w(own.a);
      own = by_degree({own.a, own.c - own.b, own.c, -own.x / own.w, Twofold(1) / own.w});
    }
    // Euler's transformation, which multiplies by w^excess.
    const Point twin = by_degree({own.c - own.a, own.c - own.b, own.c, own.x, own.w});
    const Twofold excess = own.c - own.a - own.b;
    const bool has_twin = !ends(own.c), is_polynomial = ends(own.a) || ends(twin.a);
    const bool twin_leads = !ends(own.a) && (ends(twin.a) || excess.hi < 0);
    const double w = own.w.hi;
    if (w == 0 && !ends(own.a)) {
      return over_gammas<N>(twin.a, twin.b) * over_gammas<N>(own.c, excess).inverse();
    }

    const auto by_either_series = [&](bool is_last_resort) {
      Estimate found = Estimate::unknown();
#pragma unroll 1
      for (int turn = 0; turn <= has_twin && !is_good(found); ++turn) {
        const bool is_twin = twin_leads != bool(turn);
        const Point at = is_twin ? twin : own;
        // Near 1, the terms fall as k^-excess.
        const bool is_quick = ends(at.a) || w >= 0.25 || (is_twin ? -excess : excess).hi > 16;
        if (is_quick == is_last_resort || (w <= 0 && (!ends(at.a) || (is_twin && !w)))) continue;
        if (is_last_resort && w < 0x1p-9) continue;
        const Estimate outer = is_twin ? factor * power_of_w(excess) : factor;
        found = outer * Methods::by_series(at);
        if (!is_good(found) && ends(at.a)) found = outer * Methods::by_degrees(at);
      }
      return found;
    };
    Estimate found = by_either_series(false);
    if (!is_good(found) && w > 0 && w < 0.75 && !is_polynomial && !excess.is_whole()) {
      const Estimate second = near_one<N>(twin, own, -excess) * power_of_w(excess);
      found = (near_one<N>(own, twin, excess) + second) * factor *
              Estimate::over_gamma<N>(own.c).inverse();
    }
    if constexpr (TAKES_STEPS<N>) {
      if (!is_good(found)) found = factor * Methods::by_steps(own, TOLERANCE);
      if (!is_good(found)) found = by_either_series(true);
    }
    return found;
  }

  // One of the two series in w of DLMF 15.8.4.
  template <typename N>
  static INLINE Estimate near_one(const Point& at, const Point& twin, Twofold excess) {
    const Point series = {at.a, at.b, -excess + 1, at.w, at.x};
    return HypergeometricMethods<Family::gauss, N>::by_series(series) *
           over_gammas<N>(twin.a, twin.b) * Estimate::over_gamma<N>(excess).inverse();
  }
};
