// The beta function, and the regularised incomplete gamma and beta functions. They are worked out
// in double precision, as far as a result of type T needs. Each tail keeps its relative accuracy,
// and the work is bounded whatever the arguments.
#pragma once

#include "fits.cuh"
#include "stirling.cuh"

template <typename T>
struct Incomplete : Math<> {
  // The shares of a distribution that lie below a point and above it.
  struct Tails {
    double lower, upper;
  };

  static OUTLINE double beta(double a, double b) {
    const double less = minimum(a, b), more = maximum(a, b);
    if (less > 0 && is_infinite(more)) return 0;
    if (less <= 0 && less == floor(less) && !is_infinite(less)) {
      // The pole cancels only against one of Gamma(a + b).
      if (more <= 0 || more != floor(more) || a + b > 0) return 1 / (less - less);
      return (fmod(more, 2.0) ? -1 : 1) * exp(Large::log_beta(1 - (a + b), more));
    }
    return sign_of_gamma(a) * sign_of_gamma(b) * sign_of_gamma(a + b) * exp(Large::log_beta(a, b));
  }

  static OUTLINE Tails gamma_tails(double a, double x) {
    if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || is_infinite(a)))) return undefined();
    if (x == 0 || is_infinite(a)) return lower(0);
    if (a == 0 || is_infinite(x)) return lower(1);
    const double weight = exp(Large::log_poisson(a, x));  // x^a exp(-x) / Gamma(a + 1)
    if (a >= BELL_SHAPED) {
      const auto bend = [&](double s) { return x * exp_less_line(s); };
      return by_quadrature(a * weight, x - a, x, bend);
    }
    if (x >= maximum(a, 1.0)) {
      const auto step = [&](double n) { return Step{n * (a - n), x - a + (2 * n + 1)}; };
      return upper(a * weight / fraction(x - a + 1, step));
    }
    if (a < 1) {
      const double log_lead = a * log(x) - Large::log_rising(1, a);
      return of_small_shape(a, log_lead, [&](double) { return -x; });
    }
    double term = 1, sum = 1;
    for (double n = 1; term > TOLERANCE * sum; ++n) sum += term *= x / (a + n);
    return lower(weight * sum);
  }

  static OUTLINE Tails beta_tails(double a, double b, double x) {
    const bool is_at_0 = a == 0 || is_infinite(b), is_at_1 = b == 0 || is_infinite(a);
    if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1)) return undefined();
    if (a == b && is_at_0) return undefined();
    if (x == 0 || x == 1) return lower(x);
    if (is_at_0 || is_at_1) return lower(is_at_0);
    if (is_infinite(a + b)) a /= 2, b /= 2;  // It is as sharp a step either way.

    const double y = 1 - x, n = a + b, excess = b * x - a * y;  // n x - a
    // x^a y^b / Beta(a, b). Two Poisson counts, given their sum, are binomial.
    const double log_binomial = Large::log_poisson(a, n * x, excess) +
                                Large::log_poisson(b, n * y, -excess) - Large::log_poisson(n, n, 0);
    const double weight = exp(log_binomial);
    if (minimum(a, b) >= BELL_SHAPED) {
      const auto bend = [&](double s) {
        return n * log1p(y * exp_less_line(-x * s) + x * exp_less_line(y * s));
      };
      return by_quadrature(weight * (a / n * b), excess, n * x * y, bend);
    }
    // Both methods below converge on the near side of the mean, and the function is symmetric.
    const bool is_mirrored = excess > y - x;
    const Tails near = near_beta_tails(
        is_mirrored ? Beta{b, a, y, x, -excess, log1p(-x)} : Beta{a, b, x, y, excess, log(x)},
        weight);
    return is_mirrored ? Tails{near.upper, near.lower} : near;
  }

 private:
  using Large = Stirling<double>;

  static constexpr double TOLERANCE = sizeof(T) == 4 ? 0x1p-32 : 0x1p-56;
  // Series and fractions take steps in proportion to the root of the shape. From this shape on,
  // quadrature is quicker, and so none of them comes near MOST_STEPS.
  static constexpr double BELL_SHAPED = 128, MOST_STEPS = 1000;

  struct Step {
    double numerator, denominator;
  };

  struct Beta {
    double a, b, x, y, excess, log_x;
  };

  static INLINE Tails lower(double share) { return {share, 1 - share}; }
  static INLINE Tails upper(double share) { return {1 - share, share}; }
  static INLINE Tails undefined() { return lower(bit_cast<float>(0x7fc00000u)); }

  static INLINE double sign_of_gamma(double x) { return x < 0 && fmod(floor(x), 2.0) ? -1 : 1; }

  // The fraction is that of DiDonato and Morris (1992), which does not cancel for a large shape.
  static INLINE Tails near_beta_tails(Beta at, double weight) {
    const double a = at.a, b = at.b, x = at.x, n = a + b, lead = 1 - at.excess;
    if (a < 1) {
      const double log_lead = a * at.log_x + Large::log_rising(b, a) - Large::log_rising(1, a);
      return of_small_shape(a, log_lead, [&](double k) { return (k - b) * x; });
    }
    const auto step = [&](double m) {
      const double inverse = 1 / (a + (2 * m - 1)), product = m * ((b - m) * x);
      return Step{(a + (m - 1)) * inverse * ((n + (m - 1)) * x * inverse) * product,
                  m + product * inverse + (a + m) / (a + (2 * m + 1)) * (lead + m * (1 + at.y))};
    };
    const double joint = minimum(a, b) * (maximum(a, b) / n);  // b / n alone could be subnormal.
    return lower(weight * joint / fraction(a / (a + 1) * lead, step));
  }

  // first + n1 / (d1 + n2 / (d2 + ...)), as a sum of its convergents' differences (Steed's method).
  template <typename Steps>
  static INLINE double fraction(double first, Steps steps) {
    Step step = steps(1);
    double ratio = 1 / step.denominator, change = step.numerator * ratio, sum = first + change;
    for (double n = 2; n < MOST_STEPS && fabs(change) > TOLERANCE * sum; ++n) {
      step = steps(n);
      const double carried = step.numerator * ratio;
      ratio = 1 / (step.denominator + carried);
      sum += change *= -carried * ratio;
    }
    return sum;
  }

  // The lower tail is lead (1 + a sum(factor(1) ... factor(k) / k! / (a + k))). For a small shape
  // it is nearly 1, so the upper tail is formed from the parts.
  template <typename Factor>
  static INLINE Tails of_small_shape(double a, double log_lead, Factor factor) {
    double term = 1, sum = 0;
    for (double k = 1; k < MOST_STEPS && fabs(term) > TOLERANCE * fabs(sum); ++k) {
      term *= factor(k) / k;
      sum += term / (a + k);
    }
    const double lead = exp(log_lead), rest = lead * a * sum;
    return {minimum(lead + rest, 1.0), maximum(-expm1(log_lead) - rest, 0.0)};
  }

  // Over log(x) or logit(x), the density at a distance s from the point is density * exp(-slope s -
  // bend(s)), where bend(s) is about curvature s^2 / 2. This integrates it away from the mode, for
  // as far as it matters.
  template <typename Bend>
  static INLINE Tails by_quadrature(double density, double slope, double curvature, Bend bend) {
    const double reach = 50 / (fabs(slope) / 2 + hypot(slope / 2, 5 * sqrt(curvature)));
    const double end = slope < 0 ? -reach : reach;
    const auto relative = [&](double u) { return exp(-slope * (end * u) - bend(end * u)); };
    const double share = density * (reach * Fits<double>::integral(relative));
    return slope < 0 ? lower(share) : upper(share);
  }

  // exp(s) - 1 - s, for |s| up to 1.25.
  static INLINE double exp_less_line(double s) {
    double sum = 1;
#pragma unroll
    for (int n = sizeof(T) == 4 ? 13 : 20; n > 2; --n) sum = 1 + s * (1.0 / n) * sum;
    return s * s / 2 * sum;
  }
};
