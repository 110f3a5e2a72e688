// Cross entropy against a distribution: class weights, label smoothing, and probabilities.
//
// Class c has the mass weight[c] * ((1 - smoothing) * p[c] + smoothing / classes), where p is given
// or is 1 at the target. The loss is the sum of mass * -log softmax. These are formulas for the
// kernel of `cross_entropy.cu`, with `Labels` in the place of its target.
#include "cross_entropy.cu"

// One of `index` and `probabilities` is given. `smoothing` is zero unless SMOOTH.
template <bool SMOOTH, typename Index, typename Probabilities, typename Weight>
struct Labels {
  static constexpr bool IS_INDEX = is_given<Index>, IS_WEIGHTED = is_given<Weight>;
  static constexpr bool IS_SPREAD = SMOOTH || !IS_INDEX;  // Whether other classes have any mass.

  Index index;
  Probabilities probabilities;
  Weight weight;
  double smoothing;

  template <typename Position>
  INLINE auto row(const Position& at) const {
    using Row = Labels<SMOOTH, decltype(index.row(at)), decltype(probabilities.row(at)),
                       decltype(weight.row(at))>;
    return Row{index.row(at), probabilities.row(at), weight.row(at), smoothing};
  }
};

// A row's masses. That of a target is `peak`, beside any that is spread over all classes.
template <typename Row>
struct Masses {
  using T = typename Row::T;
  using Given = decltype(Row::tensors.target);

  const Row& row;
  i64 target = -1;
  bool counts = true;
  T kept, evened, weight = 1, peak = 0;

  INLINE Masses(const Row& row, const Classes& classes) : row(row) {
    const Given& given = row.tensors.target;
    kept = 1 - given.smoothing, evened = T(given.smoothing) * row.share;
    if constexpr (Given::IS_INDEX) {
      target = *given.index.data;
      counts = classes.count(target, row.is_led_here);
      weight = counts ? row.whole.read_or(T(1), given.weight, target)[0] : 0;
      peak = kept * weight;
    }
  }

  template <typename Window, typename Offset>
  INLINE auto spread(const Window& window, Offset column) const {
    const auto weights = window.read_or(T(1), row.tensors.target.weight, column);
    const auto p = window.read_or(T(0), row.tensors.target.probabilities, column);
    return unrolled<sizeof(p) / sizeof(T)>(
        [&](int i) { return weights[i] * (Given::IS_INDEX ? evened : kept * p[i] + evened); });
  }

  // The sum of each spread mass times `factor` of its logit.
  template <typename Held, typename Factor>
  INLINE T total(const Held& held, Factor factor) const {
    if constexpr (!Given::IS_SPREAD) return 0;
    return held.template total_by_packs<Sum>(
        [&](const auto& window, auto column, const auto&, const auto& x) {
          const auto masses = spread(window, column);
          return unrolled<sizeof(x) / sizeof(T)>([&](int i) { return masses[i] * factor(x[i]); });
        });
  }
};

// If `out` is complex, it also takes the row's share of a mean's divisor.
template <bool ROUGH>
struct SoftLoss {
  template <typename Row>
  static INLINE void apply(const Row& row, const Classes& classes) {
    using T = typename Row::T;
    const auto& tensors = row.tensors;
    const Masses<Row> masses(row, classes);
    const bool has_peak = Masses<Row>::Given::IS_INDEX && masses.counts;
    const T chosen = has_peak ? row.whole.read_or(T(0), tensors.logits, masses.target)[0] : 0;
    const Exponentials<T, ROUGH> powers(row);
    // At this scale no difference of logits overflows, nor their sum, and no term underflows.
    constexpr T SMALL = 0x1p-32;
    const T logarithm = Math<>::log(powers.sum) * SMALL, top = powers.top * SMALL;
    const auto surprise = [&](T x) { return fma(x, -SMALL, top) + logarithm; };
    const T sum = masses.total(row, surprise) + (has_peak ? masses.peak * surprise(chosen) : 0);
    constexpr T SCALE = is_complex<typename decltype(tensors.out)::Element> ? LOSS_SCALE : 1;
    const T loss = masses.counts ? sum * (SCALE / SMALL) : 0;
    if (row.is_led_here) store_if_given(tensors.out, Complex<T>{loss, masses.weight});
  }
};

template <bool ROUGH>
struct SoftLossGradient {
  template <typename Row>
  static INLINE void apply(const Row& row, const Classes& classes) {
    using T = typename Row::T;
    using Given = typename Masses<Row>::Given;
    const auto& tensors = row.tensors;
    const Masses<Row> masses(row, classes);
    T scale = convert<T>(tensors.grad.read({}));
    if constexpr (is_given<decltype(tensors.count)>) scale /= convert<T>(tensors.count.read({}));

    T mass = 1;
    if constexpr (Given::IS_WEIGHTED || !Given::IS_INDEX) {
      // In a loop, or the masses would stay in registers beside the logits until the last pass.
      mass = masses.peak + masses.total(row.reread(), [](T) { return T(1); });
    }
    const Exponentials<T, ROUGH> powers(row);
    const T per_power = mass / powers.sum;
    row.finish([&](const auto& window, auto column, const auto&, const auto& x) {
      const auto ahead = decltype(column)(masses.target) - column;
      const auto spread = masses.spread(window, column);
      window.write_each(tensors.out, column, [&](int i) {
        const T own = (Given::IS_SPREAD ? spread[i] : 0) + (ahead == i ? masses.peak : 0);
        return masses.counts ? (powers.of(x[i]) * per_power - own) * scale : 0;
      });
    });
  }
};
