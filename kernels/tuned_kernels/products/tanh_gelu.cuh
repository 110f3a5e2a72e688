// out = tanh_gelu(total + bias), rounded once. `Plain` is an `Epilogue` with at most a bias. The
// file follows `sinks.cuh`, and is apart from it so that it is no part of other products' kernels.
template <int PACK, typename Plain>
struct WithTanhGelu : Plain {
  using Element = typename Plain::Element;
  using Offset = typename Plain::Offset;
  using T = typename Plain::T;

  template <int N, typename Bias, typename Residual>
  INLINE Array<Element, N> results(Offset batch, Offset row, Offset column,
                                   const Array<T, N>& totals, const Bias& bias,
                                   const Residual&) const {
    static_assert(!is_given<Residual>);
    return unrolled<N>([&](int i) {
      T value = totals[i];
      if constexpr (is_given<Bias>) value += bias.template run<T, N>(batch, row, column)[i];
      return this->out.resolve(convert<Element>(Math<is_small_float<Element>>::tanh_gelu(value)));
    });
  }

  template <typename Sizes, typename Totals>
  INLINE void store(const Sizes& sizes, Job<Offset> job, Offset row, Offset column,
                    const Totals& totals) const {
    const auto& out = this->out;
    const Offset start = out.batch(job.batch) + out.rows(row);
    in_runs<PACK>(sizes, row, column, totals, [&](Offset first, const auto& run) {
      store_pack(out.data + (start + out.columns(first)),
                 results(job.batch, row, first, run, this->bias, this->residual));
    });
  }
};
