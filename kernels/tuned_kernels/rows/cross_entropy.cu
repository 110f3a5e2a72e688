// Cross entropy and its gradient. Each reads a row of logits once, and no probability is ever
// stored. `shared_row.cuh` says how threads map to the row.
#include "bounds.cuh"
#include "dependent_launch.cuh"
#include "statistics.cuh"

struct Classes {
  Bounds bounds;
  i64 ignored;

  // Whether a row with this target has a loss. One that is out of range is reported, and has none.
  INLINE bool count(i64 target, bool reports) const {
    if (reports && target != ignored && !bounds.contain(target)) bounds.report(target);
    return target != ignored && bounds.contain(target);
  }
};

// Apart from `logits` and a gradient in `out`, each has one element for the row.
template <typename Logits, typename Target, typename Grad, typename Count, typename Out>
struct LossTensors {
  template <int PACK>
  using Stored = Array<typename Logits::Element, PACK>;

  Logits logits;
  Target target;
  Grad grad;
  Count count;
  Out out;

  INLINE const auto* anchor() const {
    if constexpr (is_given<Grad>) {
      return out.data;
    } else {
      return logits.view.data;
    }
  }

  template <typename T, int PACK>
  static INLINE Array<T, PACK> values(const Stored<PACK>& stored) {
    return widened<T>(stored);
  }

  template <int N, int PACK, typename Columns, typename Offset>
  INLINE auto load(const Window<PACK, Columns>& window, Offset column, Offset step) const {
    return window.template read<N>(logits, column, step);
  }

  template <typename... Arguments>
  INLINE void loaded(const Arguments&...) const {}
};

// Losses are added up at this scale, so that a mean fits even where one loss, or the sum, does not.
// A loss is zero or at least an epsilon, so none underflows.
constexpr double LOSS_SCALE = 0x1p-64;

// If `out` is complex, it takes the loss and whether that counts, for `total_losses`.
template <bool ROUGH>
struct Loss {
  template <typename Row>
  static INLINE void apply(const Row& row, const Classes& classes) {
    using T = typename Row::T;
    const auto& tensors = row.tensors;
    // The target's logit is on its way while the statistics are found.
    const i64 target = row.is_led_here ? *tensors.target.data : 0;
    const bool counts = row.is_led_here && classes.count(target, true);
    const T chosen = counts ? row.whole.read_or(T(0), tensors.logits, target)[0] : 0;
    const Exponentials<T, ROUGH> powers(row);
    constexpr T SCALE = is_complex<typename decltype(tensors.out)::Element> ? LOSS_SCALE : 1;
    // Fused this way round, nothing waits for `chosen` until the statistics are known.
    const T below_top = fma(chosen, -SCALE, powers.top * SCALE);
    const T loss = counts ? Math<>::log(powers.sum) * SCALE + below_top : 0;
    if (row.is_led_here) store_if_given(tensors.out, Complex<T>{loss, T(counts)});
  }
};

// The probabilities are found again, which costs no memory traffic.
template <bool ROUGH>
struct LossGradient {
  template <typename Row>
  static INLINE void apply(const Row& row, const Classes& classes) {
    using T = typename Row::T;
    const auto& tensors = row.tensors;
    const i64 target = *tensors.target.data;
    const bool counts = classes.count(target, row.is_led_here);
    T scale = convert<T>(tensors.grad.read({}));
    if constexpr (is_given<decltype(tensors.count)>) scale /= convert<T>(tensors.count.read({}));

    const Exponentials<T, ROUGH> powers(row);
    const T per_power = scale / powers.sum;
    row.finish([&](const auto& window, auto column, const auto&, const auto& x) {
      const auto ahead = decltype(column)(target) - column;
      window.write_each(tensors.out, column, [&](int i) {
        return counts ? powers.of(x[i]) * per_power - (ahead == i ? scale : 0) : 0;
      });
    });
  }
};

template <typename Formula, typename Held, int MOST_THREADS, typename Rows, typename Columns,
          typename... Given>
__global__ void __launch_bounds__(MOST_THREADS, Held::KEPT == Kept::computed)
    cross_entropy_rows(Team team, Rows rows, Columns columns, Classes classes, Lookahead logits,
                       Given... given) {
  take_turn();
  logits.request();
  const auto work = [&](const auto& row) { Formula::apply(row, classes); };
  with_row<Held, LossTensors>(team, team.place<typename Rows::Offset>(), rows, columns, work,
                              given...);
}

// One block adds up the rows' losses in a fixed order. With a `count`, the loss is their mean.
template <typename T, typename Element>
__global__ void __launch_bounds__(1024)
    total_losses(Team team, const Complex<T>* losses, u64 rows, Element* loss, T* count) {
  take_turn();
  Complex<double> sum = {};
#pragma unroll 8
  for (u64 row = threadIdx.x; row < rows; row += blockDim.x) {
    sum = sum + convert<Complex<double>>(losses[row]);
  }
  sum = team.total<Sum, false>(sum);
  if (threadIdx.x) return;
  *loss = convert<Element>((count ? sum.re / sum.im : sum.re) / LOSS_SCALE);
  if (count) *count = sum.im;
}
