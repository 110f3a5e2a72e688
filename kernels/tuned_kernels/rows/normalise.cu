// Softmax and the norms: a few statistics of a row, and then each element rewritten by them.
// `shared_row.cuh` says how threads map to the row.
#include "statistics.cuh"

template <typename Element>
struct Computed {
  using Type = float;
};
template <>
struct Computed<double> {
  using Type = double;
};

// A row's elements are `in`, plus any `residual`, rounded as `out` is.
template <typename In, typename Residual, typename Weight, typename Bias, typename Out,
          typename Sums, typename Mean, typename InverseDeviation>
struct RowTensors {
  using Element = typename Out::Element;
  template <int PACK>
  using Stored = Array<Element, PACK>;

  In in;
  Residual residual;
  Weight weight;
  Bias bias;
  Out out;
  Sums sums;
  Mean mean;
  InverseDeviation inverse_deviation;

  INLINE const Element* anchor() const { return out.data; }

  template <typename T, int PACK>
  static INLINE Array<T, PACK> values(const Stored<PACK>& stored) {
    return widened<T>(stored);
  }

  template <int N, int PACK, typename Columns, typename Offset>
  INLINE auto load(const Window<PACK, Columns>& window, Offset column, Offset step) const {
    const auto own = window.template read<N>(in, column, step);
    if constexpr (is_given<Residual>) {
      using T = typename Computed<Element>::Type;
      const auto added = window.template read<N>(residual, column, step);
      return unrolled<N>([&](int item) {
        const auto x = widened<T>(own[item]), y = widened<T>(added[item]);
        return unrolled<PACK>([&](int i) { return convert<Element>(x[i] + y[i]); });
      });
    } else {
      return unrolled<N>([&](int item) { return widened<Element>(own[item]); });
    }
  }

  template <int PACK, typename Columns, typename Offset>
  INLINE void loaded(const Window<PACK, Columns>& window, Offset column,
                     const Stored<PACK>& pack) const {
    if constexpr (is_given<Sums>) window.write(sums, column, pack);
  }
};

// Stores `result` of every element, times any weight and plus any bias.
template <typename Row, typename Result>
INLINE void rewrite(const Row& row, Result result) {
  using T = typename Row::T;
  row.finish([&](const auto& window, auto column, const auto&, const auto& values) {
    const auto weights = window.read_or(T(1), row.tensors.weight, column);
    const auto biases = window.read_or(T(-0.0), row.tensors.bias, column);
    window.write_each(row.tensors.out, column,
                      [&](int i) { return result(values[i]) * weights[i] + biases[i]; });
  });
}

template <bool LOG, bool ROUGH>
struct Softmax {
  template <typename Row, typename T = typename Row::T>
  static INLINE void apply(const Row& row, double) {
    const Exponentials<T, ROUGH> powers(row);
    const T scale = LOG ? Math<>::log(powers.sum) : 1 / powers.sum;
    rewrite(row, [&](T x) { return LOG ? x - powers.top - scale : powers.of(x) * scale; });
  }
};

// Layer norm if CENTRED, and else RMS norm.
template <bool CENTRED>
struct Norm {
  template <typename Row, typename T = typename Row::T>
  static INLINE void apply(const Row& held, double eps) {
    Frame<T, CENTRED>::measure(held, eps, [](const auto& row, const auto& frame) {
      if (row.is_led_here) {
        store_if_given(row.tensors.mean, frame.mean());
        store_if_given(row.tensors.inverse_deviation, frame.over_deviation(1));
      }
      rewrite(row, [&](T x) { return frame.normalised(x); });
    });
  }
};

template <typename Formula, typename Held, int MOST_THREADS, typename Rows, typename Columns,
          typename... Given>
__global__ void __launch_bounds__(MOST_THREADS, Held::KEPT == Kept::computed)
    normalise_rows(Team team, Rows rows, Columns columns, double eps, Lookahead input,
                   Given... given) {
  input.request();
  const auto work = [&](const auto& row) { Formula::apply(row, eps); };
  with_row<Held, RowTensors>(team, team.place<typename Rows::Offset>(), rows, columns, work,
                             given...);
}
