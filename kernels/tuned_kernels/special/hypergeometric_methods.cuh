// Three ways to a hypergeometric function. Each works in the type N, and bounds its own error.
#pragma once

#include "estimate.cuh"

// 1F1(a; c; x), 2F1(a, b; c; x), and the divergent 2F0(a, b; ; x).
enum class Family { confluent, gauss, asymptotic };

// For 2F1, `w` is 1 - x, which keeps its digits where x is near 1. Otherwise it is 1.
struct HypergeometricPoint {
  Twofold a, b, c, x, w;
};

// The errors of two linked numbers. Bounds on each would grow even where the recurrence that links
// them only rotates, so this keeps an ellipse: the image of the unit disc under [a 0; b c].
struct ErrorEllipse : Math<> {
  double a, b, c;

  // Follows the linear map whose rows are `top` and `bottom`, and takes in that step's own errors.
  OUTLINE ErrorEllipse mapped(Both<double> top, Both<double> bottom, Both<double> own) const {
    const auto [t0, t1] = top;
    const auto [b0, b1] = bottom;
    const auto [first, second] = own;
    const double p = t0 * a + t1 * b, q = t1 * c, r = b0 * a + b1 * b, s = b1 * c;
    const double length = hypot(hypot(p, q), first), over = length ? 1 / length : 0;
    const double along = r * (p * over) + s * (q * over);
    const double across = hypot(r - along * (p * over), s - along * (q * over));
    return {{}, length, along, hypot(across, hypot(along * (first * over), second))};
  }

  // On the first number. Each step's errors were added in squares, and may all have one sign.
  INLINE double bound(double steps) const { return a * sqrt(2 * steps + 2); }
};

template <Family FAMILY, typename N>
struct HypergeometricMethods : Precisions {
  using Point = HypergeometricPoint;

  static INLINE Estimate by_series(Point at) {
    const Sum sum = series(at);
    const double slope = lead(sum.slope) * minimum(size(at.w), 1.0);
    return {lead(sum.value), sum.error + U * size(sum.value), double(sum.exponent), slope};
  }

  // A polynomial of degree -a, from those of lower degrees (DLMF 13.3.1 and 15.5.11).
  static OUTLINE Estimate by_degrees(Point at) {
    const double degree = -at.a.hi;
    if (degree > MOST_TERMS) return Estimate::unknown();
    const Twofold start = at.c - (IS_GAUSS ? at.b : at.x);
    const N w = narrowed<N>(at.w);
    N value = 1, before = 0;
    ErrorEllipse errors = {};
    int exponent = 0;
    for (double k = 0; k < degree; ++k) {
      const N first = narrowed<N>(start, k), second = IS_GAUSS ? narrowed<N>(at.b, k) * w : N(k);
      const N over = N(1) / narrowed<N>(at.c, k);
      const N rise = (first + second) * over, fall = w * k * over;
      const N next = rise * value - fall * before;
      const double parts =
          (size(first) + size(second)) * size(over) * size(value) + size(fall) * size(before);
      const int own = exponent_of(size(next) + size(value));
      const double unit = scaled(1.0, -own);
      errors = errors.mapped({lead(rise) * unit, -lead(fall) * unit}, {unit, 0},
                             {10 * ROUNDING<N> * parts * unit, 0});
      before = value * unit, value = next * unit, exponent += own;
    }
    const double slope = degree * lead(value - before) * minimum(size(w), 1.0);
    return {lead(value), errors.bound(degree) + U * size(value), double(exponent), slope};
  }

  // For positive x and w. Taylor steps follow the differential equation, from a point where the
  // series is within `tolerance`.
  static OUTLINE Estimate by_steps(Point to, double tolerance) {
    if (!(to.x.hi > 0 && to.x.hi < MOST_TERMS && to.w.hi > 0x1p-900)) return Estimate::unknown();
    // For a negative c, errors grow as x^(1 - c), so a late start is better than a precise one.
    const double goal = to.c.hi < 0 ? 0x1p-12 * tolerance : 0x1p16 * ROUNDING<N>;
    Point from = to;
    from.x = power_of_two_within(IS_GAUSS ? minimum(to.x.hi, 0.5) : to.x.hi);
    Sum first;
    for (int tries = 0;; ++tries, from.x.hi /= to.c.hi < 0 ? 2 : 4) {
      if (tries == MOST_STARTS) return Estimate::unknown();
      first = series(from);
      if (first.error <= goal * size(first.value)) break;
    }

    // The state is the value, and its derivative times x w.
    N x = from.x.hi, w = IS_GAUSS ? N(1) - x : N(1);
    N value = first.value, slope = first.slope * w;
    ErrorEllipse errors = {{}, first.error, 0, first.slope_error};
    int exponent = first.exponent;
    const N c = narrowed<N>(to.c), pull = IS_GAUSS ? narrowed<N>(to.a + to.b, 1) : N(1);
    const double stiffness = (size(to.a) + 1) * (IS_GAUSS ? size(to.b) + 1 : 1);
    for (int steps = 1; steps <= MOST_STEPS; ++steps) {
      const N left = IS_GAUSS && lead(x) >= 0.5 ? w - narrowed<N>(to.w) : narrowed<N>(to.x) - x;
      const N span = x * w, drag = c - pull * x;
      // A power of two keeps the position exact. Within it, no solution grows more than e^4 times.
      const double radius = IS_GAUSS ? minimum(lead(x), lead(w)) : lead(x);
      const double reach = 4 * lead(span) / (size(drag) + sqrt(stiffness * lead(span)));
      const double longest = power_of_two_within(minimum(radius / 2, reach));
      if (!(longest > 0x1p-24 * radius)) break;
      const bool is_last = lead(left) <= longest;
      const N h = is_last ? left : N(longest), ratio = h / span;
      if (lead(h) != 0) {
        const double doubt = 1 + (size(c) + size(pull) * lead(x)) * size(ratio);
        const Step step = taylor(to, value, slope * ratio, (IS_GAUSS ? w - x : w) * ratio,
                                 drag * ratio, h * ratio, doubt);
        x = x + h;
        if constexpr (IS_GAUSS) w = w - h;
        const N back = x * w / h, moved = step.moment * back;
        const int own = exponent_of(size(step.sum) + size(moved));
        const double unit = scaled(1.0, -own), lower = lead(back) * unit;
        errors = errors.mapped(
            {step.of_value.sum * unit, step.of_slope.sum * lead(ratio) * unit},
            {step.of_value.moment * lower, step.of_slope.moment * lead(ratio) * lower},
            {step.error * unit, step.moment_error * lower});
        value = step.sum * unit, slope = moved * unit, exponent += own;
      }
      if (is_last) {
        const double rounding = U * size(value) + 8 * ROUNDING<N> * size(slope);
        return {lead(value), errors.bound(steps) + rounding, double(exponent), lead(slope)};
      }
      if (!(errors.a < 1)) break;
    }
    return Estimate::unknown();
  }

 private:
  static constexpr bool IS_GAUSS = FAMILY == Family::gauss;
  static constexpr bool HAS_B = FAMILY != Family::confluent, HAS_C = FAMILY != Family::asymptotic;
  static constexpr int MOST_TERMS = 1 << 14, MOST_STEPS = 1 << 12, MOST_STARTS = 24;
  static constexpr double U = ROUNDING<double>;

  // In units of 2^exponent. `slope` is x times the derivative.
  struct Sum {
    N value, slope;
    double error, slope_error;
    int exponent;
  };

  static INLINE double power_of_two_within(double x) { return scaled(0.5, exponent_of(x)); }

  static OUTLINE Sum series(Point at) {
    const int x_exponent = is_moderate(at.x.hi) ? 0 : exponent_of(at.x.hi);
    const N x = narrowed<N>(scaled(at.x, -x_exponent));
    Sum sum = {1, 0, 0, 0, 0};
    // The term has an exponent of its own, `lag`, as it may underflow and then grow again.
    N term = 1;
    double weight = 1, drift = 0;
    int lag = 0;
    for (double k = 0; k < MOST_TERMS; ++k) {
      const N a = narrowed<N>(at.a, k), b = HAS_B ? narrowed<N>(at.b, k) : N(1);
      const N c = HAS_C ? narrowed<N>(at.c, k) : N(1);
      if (lead(a) == 0 || lead(b) == 0 || lead(x) == 0) return sum;
      if (const double last = size(term) * weight; last <= sum.error + 0x1p-60 * size(sum.value)) {
        const auto [share, reach] = tail(at, size(a), size(b), lead(c), k);
        const double rest = last * share;
        if (HAS_C ? rest * reach <= sum.slope_error : rest <= 0x1p-60 * size(sum.value)) {
          sum.error += rest, sum.slope_error += rest * reach;
          return sum;
        }
      }
      if (!HAS_C && k * size(at.x) > 2) break;

      N above = (HAS_B ? a * b : a) * x;
      drift += 12 * ROUNDING<N>;
      if (size(above) < 0x1p-700) above = 0x1p-700, drift += 2;  // It may have underflowed.
      term = term * (above / (c * (k + 1)));
      if (x_exponent || !is_moderate(lead(term))) {
        if (lead(term) - lead(term) != 0) break;
        const int own = exponent_of(lead(term));
        term = scaled(term, -own), lag += own + x_exponent;
        if (lag > 0) {
          sum = {scaled(sum.value, -lag), scaled(sum.slope, -lag), scaled(sum.error, -lag),
                 scaled(sum.slope_error, -lag), sum.exponent + lag};
          lag = 0;
        }
        weight = scaled(1.0, lag);
      }
      const N added = term * weight;
      sum.value = sum.value + added, sum.slope = sum.slope + added * (k + 1);
      sum.error += size(added) * drift + ROUNDING<N> * size(sum.value);
      sum.slope_error += size(added) * drift * (k + 1) + ROUNDING<N> * size(sum.slope);
    }
    return {not_a_number(), 0, not_a_number(), 0, 0};
  }

  // Bounds on the sum of the terms after number k, as a share of that one, and on their mean
  // number. The parameters have had k added. They are NaN while the terms may yet grow.
  static INLINE Both<double> tail(const Point& at, double a, double b, double c, double k) {
    const double x = size(at.x), d = k + 1;
    if constexpr (!HAS_C) {
      // It is above Olver's bound (DLMF 13.7.5), where |1 - a - b| x is at most 1/4.
      return {16 * d * exp(4 * x * (size(at.a) + 1) * (size(at.b) + 1)), 0};
    }
    const double ratio = x * (IS_GAUSS ? maximum(maximum(a * b / (c * d), (a + b) / (c + d)), 1.0)
                                       : maximum(a / (c * d), 1 / (c + d)));
    const double over = c > 0 && ratio < 1 ? 1 / (1 - ratio) : not_a_number();
    return {ratio * over, k + over};
  }

  // The terms t(k) of a Taylor series, with the sums of t(k) and of k t(k).
  template <typename Number>
  struct Terms {
    Number earlier, last, sum, moment;

    INLINE Terms(Number first, Number second)
        : earlier(first), last(second), sum(first + second), moment(second) {}

    INLINE void add(Number of_earlier, Number of_last, double k) {
      const Number term = of_earlier * earlier + of_last * last;
      earlier = last, last = term, sum = sum + term, moment = moment + term * k;
    }
  };

  // `of_value` and `of_slope` are the series that start from (1, 0) and from (0, 1).
  struct Step {
    N sum, moment;
    Terms<double> of_value, of_slope;
    double error, moment_error;
  };

  // The errors come from the same recurrence on magnitudes. `doubt` is what `drag` cancelled by.
  static INLINE Step taylor(const Point& at, N first, N second, N bend, N drag, N force,
                            double doubt) {
    Terms<N> terms(first, second);
    Terms<double> of_value(1, 0), of_slope(0, 1), sizes(size(first), size(second));
    double k = 0, squares = sizes.moment;
    for (; k < 4 || (sizes.earlier + sizes.last) * k > ROUNDING<N> * sizes.moment; ++k) {
      if (k == 400) {
        squares = sizes.moment = not_a_number();
        break;
      }
      const N over = N(1) / ((k + 1) * (k + 2)), a = narrowed<N>(at.a, k);
      const N of_earlier = (IS_GAUSS ? a * narrowed<N>(at.b, k) : a) * force * over;
      const N of_last = (bend * k + drag) * over * -(k + 1);
      terms.add(of_earlier, of_last, k + 2);
      of_value.add(lead(of_earlier), lead(of_last), k + 2);
      of_slope.add(lead(of_earlier), lead(of_last), k + 2);
      sizes.add(size(of_earlier), size(of_last), k + 2);
      squares += sizes.last * (k + 2) * (k + 2);
    }
    const double error = ROUNDING<N> * (16 * doubt * sizes.moment + k * sizes.sum);
    const double moment_error = ROUNDING<N> * (16 * doubt * squares + k * sizes.moment);
    return {terms.sum, terms.moment, of_value, of_slope, error, moment_error};
  }
};
