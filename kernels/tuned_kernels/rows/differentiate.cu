// The gradients of softmax, the norms and a layer's activation, in one pass over a row and its
// incoming gradient. `shared_row.cuh` says how threads map to the row.
//
// The gradients of a weight and a bias are totals down the columns. For those a team stays
// resident and takes row after row, adding into totals of its own in shared memory. A second launch
// adds those up. Who adds what is fixed by the geometry, so every run gives the same bits.
#include "../elementwise/derivatives.cuh"
#include "dependent_launch.cuh"
#include "statistics.cuh"

// `saved` is the op's input or its result. `added` is a gradient that bypassed the norm.
// `rounded` is `out` again in a half type.
template <typename Saved, typename Grad, typename Weight, typename Added, typename Out,
          typename Rounded>
struct GradientTensors {
  template <int PACK>
  struct Stored {
    Array<typename Saved::Element, PACK> saved;
    Array<typename Grad::Element, PACK> grad;
  };

  Saved saved;
  Grad grad;
  Weight weight;
  Added added;
  Out out;
  Rounded rounded;

  INLINE const auto* anchor() const { return out.data; }

  template <typename T, int PACK>
  static INLINE Array<T, PACK> values(const Stored<PACK>& stored) {
    return widened<T>(stored.saved);
  }

  template <int N, int PACK, typename Columns, typename Offset>
  INLINE auto load(const Window<PACK, Columns>& window, Offset column, Offset step) const {
    return unrolled<N>([&](int item) {
      const Offset first = column + item * step;
      return Stored<PACK>{window.read(saved, first), window.read(grad, first)};
    });
  }

  template <typename... Arguments>
  INLINE void loaded(const Arguments&...) const {}
};

// The sum of `term(x, g)` over a row, where g is the incoming gradient times `unit` and any weight.
template <typename Row, typename T, typename Term>
INLINE T weighted_sum(const Row& row, T unit, Term term) {
  return row.template total_by_packs<Sum>(
      [&](const auto& window, auto column, const auto& stored, const auto& values) {
        const auto grads = widened<T>(stored.grad);
        const auto weights = window.read_or(T(1), row.tensors.weight, column);
        const auto each = [&](int i) { return term(values[i], grads[i] * unit * weights[i]); };
        return unrolled<sizeof(values) / sizeof(T)>(each);
      });
}

// Calls `write(row, unit, sums)` with the array `sums_of(row, unit)`. Both take the incoming
// gradient times `unit`, which is 1 unless a step on the way to the result could overflow.
template <typename Row, typename SumsOf, typename Write>
INLINE void with_sums(const Row& row, SumsOf sums_of, Write write) {
  using T = typename Row::T;
  constexpr T SMALL = 0x1p-48;
  const auto sums = sums_of(row, T(1));
  bool is_huge = false;
#pragma unroll
  for (T sum : sums.items) is_huge |= !is_within(sum, LARGEST_FINITE<T> * SMALL);
  if (__builtin_expect(!any_row(is_huge), true)) return write(row, T(1), sums);
  const auto again = row.reread();
  const T unit = is_huge ? SMALL : 1;
  write(again, unit, sums_of(again, unit));
}

// `probability` gives that of a saved element.
template <bool LOG, typename Row, typename Probability>
INLINE void differentiate_softmax(const Row& held, Probability probability) {
  using T = typename Row::T;
  const auto sums_of = [&](const auto& row, T unit) {
    const auto term = [&](T saved, T g) { return LOG ? g : g * probability(saved); };
    return Array<T, 1>{{weighted_sum(row, unit, term)}};
  };
  with_sums(held, sums_of, [&](const auto& row, T unit, Array<T, 1> sum) {
    row.finish([&](const auto& window, auto column, const auto& stored, const auto& saved) {
      const auto grads = widened<T>(stored.grad);
      window.write_each(row.tensors.out, column, [&](int i) {
        const T g = grads[i] * unit, p = probability(saved[i]);
        return (LOG ? g - p * sum[0] : p * (g - sum[0])) * (1 / unit);
      });
    });
  });
}

// From the result.
template <bool LOG, bool ROUGH>
struct SoftmaxGradient {
  template <typename Row, typename Totals>
  static INLINE void apply(const Row& row, double, const Totals&) {
    differentiate_softmax<LOG>(row, [](auto y) { return LOG ? exp_of_difference<ROUGH>(y) : y; });
  }
};

// From the input, since a result in a half type has too few digits.
template <bool LOG, bool ROUGH>
struct SoftmaxGradientFromInput {
  template <typename Row, typename Totals, typename T = typename Row::T>
  static INLINE void apply(const Row& row, double, const Totals&) {
    const Exponentials<T, ROUGH> powers(row);
    const T share = 1 / powers.sum;
    differentiate_softmax<LOG>(row, [&](T x) { return powers.of(x) * share; });
  }
};

// Writes `value(i)` to each place in a pack of `out`, and of any `rounded`.
template <int PACK, typename Columns, typename Offset, typename Out, typename Rounded,
          typename Value>
INLINE void write_both(const Window<PACK, Columns>& window, Offset column, const Out& out,
                       const Rounded& rounded, Value value) {
  const auto values = unrolled<PACK>(value);
  window.write_each(out, column, [&](int i) { return values[i]; });
  if constexpr (is_given<Rounded>)
    window.write_each(rounded, column, [&](int i) { return values[i]; });
}

// A product that is not fused into the next addition.
template <typename T>
INLINE T rounded_product(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (same_type<T, float>) return __fmul_rn(a, b);
  if constexpr (same_type<T, double>) return __dmul_rn(a, b);
#endif
  return a * b;
}

// The row's statistics are found again, which costs no memory traffic.
template <bool CENTRED>
struct NormGradient {
  template <typename Row, typename Totals>
  static INLINE void apply(const Row& held, double eps, const Totals& totals) {
    Frame<typename Row::T, CENTRED>::measure(
        held, eps, [&](const auto& row, const auto& frame) { in_frame(row, frame, totals); });
  }

  // Calls `write` as `with_sums` does, with the means of the weighted gradient and of that times
  // the normalised input.
  template <typename Row, typename T, typename Write>
  static INLINE void with_means(const Row& held, const Frame<T, CENTRED>& frame, Write write) {
    const auto means_of = [&](const auto& row, T unit) {
      const T shift = CENTRED ? weighted_sum(row, unit, [](T, T g) { return g; }) * row.share : 0;
      const auto along = [&](T x, T g) { return frame.normalised(x) * g; };
      return Array<T, 2>{{shift, weighted_sum(row, unit, along) * row.share}};
    };
    with_sums(held, means_of, write);
  }

 private:
  template <typename Row, typename T, typename Totals>
  static INLINE void in_frame(const Row& held, const Frame<T, CENTRED>& frame,
                              const Totals& totals) {
    with_means(held, frame, [&](const auto& row, T unit, Array<T, 2> means) {
      const T shift = means[0], tilt = means[1];
      row.finish([&](const auto& window, auto column, const auto& stored, const auto& x) {
        const auto g = widened<T>(stored.grad);
        const auto weights = window.read_or(T(1), row.tensors.weight, column);
        const auto added = window.read_or(T(-0.0), row.tensors.added, column);
        write_both(window, column, row.tensors.out, row.tensors.rounded, [&](int i) {
          const T z = frame.normalised(x[i]), own = g[i] * unit;
          totals.add(column + i, g[i] * z, g[i]);
          // `shift` is a mean of rounded products. In a row of one, it must cancel this exactly.
          const T weighted = CENTRED ? rounded_product(own, weights[i]) : own * weights[i];
          return frame.over_deviation(weighted - shift - z * tilt) * (1 / unit) + added[i];
        });
      });
    });
  }
};

// The saved tensor is the result for relu, sigmoid and tanh, and otherwise the activation's input.
enum class Activated { relu, sigmoid, tanh, gelu, silu };

template <Activated KIND, bool ROUGH>
struct ActivationGradient {
  template <typename T>
  static INLINE T through(T saved, T grad) {
    if constexpr (KIND == Activated::relu) return saved <= 0 ? 0 : grad;
    if constexpr (KIND == Activated::sigmoid) return grad * saved * (1 - saved);
    if constexpr (KIND == Activated::tanh) return grad * (1 - saved) * (1 + saved);
    if constexpr (KIND == Activated::gelu) return grad * Slopes<ROUGH>::gelu_slope(saved);
    return grad * Slopes<ROUGH>::silu_slope(saved);
  }

  template <typename Row, typename Totals, typename T = typename Row::T>
  static INLINE void apply(const Row& row, double, const Totals& totals) {
    row.finish([&](const auto& window, auto column, const auto& stored, const auto& saved) {
      const auto g = widened<T>(stored.grad);
      window.write_each(row.tensors.out, column, [&](int i) {
        const T result = through(saved[i], g[i]);
        totals.add(column + i, result, result);
        return result;
      });
    });
  }
};

// A team's totals for each column: COUNT of those for the weight and for the bias. The columns of a
// pack lie `packs` apart, so that neighbouring threads reach neighbouring banks.
template <typename T, int PACK, int COUNT>
struct ColumnTotals {
  T* data;
  u64 packs;

  INLINE u64 size() const { return COUNT * PACK * packs; }

  template <typename Offset>
  INLINE Offset place(int kind, Offset column) const {
    return (kind * PACK + column % PACK) * Offset(packs) + column / PACK;
  }

  template <typename Offset>
  INLINE void add(Offset column, T of_weight, T of_bias) const {
    if constexpr (COUNT > 0) data[place(0, column)] += of_weight;
    if constexpr (COUNT > 1) data[place(1, column)] += of_bias;
  }
};

template <typename Formula, typename Held, int MOST_THREADS, typename Rows, typename Columns,
          typename... Given>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    differentiate_rows(Team team, Rows rows, Columns columns, double eps, Lookahead saved,
                       Lookahead grad, Given... given) {
  using T = typename Held::T;
  saved.request(), grad.request();
  const auto work = [&](const auto& row) { Formula::apply(row, eps, ColumnTotals<T, 1, 0>{}); };
  with_row<Held, GradientTensors>(team, team.place<typename Rows::Offset>(), rows, columns, work,
                                  given...);
}

// With IN_SHARED, a block leaves one set of totals in `partials`. Otherwise each team adds into its
// own set there. Shared memory starts with `reserved` Ts for the team's exchanges.
template <typename Formula, typename Held, int MOST_THREADS, int COUNT, bool IN_SHARED,
          typename Rows, typename Columns, typename... Given>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    differentiate_and_total(Team team, Rows rows, Columns columns, double eps,
                            typename Held::T* partials, u32 reserved, Given... given) {
  using T = typename Held::T;
  using Offset = typename Rows::Offset;
  take_turn();
  auto place = team.place<Offset>();
  const u32 teams = team.spans_per_block << team.spread_bits;
  const Offset first_row = Offset(blockIdx.x) * teams, stride = Offset(gridDim.x) * teams;

  ColumnTotals<T, Held::PACK, COUNT> totals = {nullptr, (columns.count - 1) / Held::PACK + 1};
  const u64 size = totals.size();
  T* const of_block = IN_SHARED ? dynamic_shared<T>() + reserved : partials + first_row * size;
  totals.data = of_block + (place.row - first_row) * size;
  for (u64 i = threadIdx.x; i < teams * size; i += blockDim.x) of_block[i] = 0;
  __syncthreads();

  const auto work = [&](const auto& row) { Formula::apply(row, eps, totals); };
#pragma unroll 1
  for (Offset first = first_row; first < rows.count; first += stride, place.row += stride) {
    with_row<Held, GradientTensors>(team, place, rows, columns, work, given...);
    __syncwarp();  // In ragged rows, a column passes from thread to thread.
  }

  if constexpr (IN_SHARED) {
    __syncthreads();
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
      T sum = of_block[i];
      for (u32 other = 1; other < teams; ++other) sum += of_block[other * u32(size) + i];
      partials[blockIdx.x * size + i] = sum;
    }
  }
}

// Adds up `sets` of `ColumnTotals`. A "row" of the team is a place in a set.
template <typename T, int PACK, int COUNT, typename Element>
__global__ void __launch_bounds__(1024)
    total_columns(Team team, const T* partials, u32 sets, u64 width, Divisor<u64> packs,
                  Element* of_weight, Element* of_bias) {
  constexpr int IN_FLIGHT = 16;
  const u64 size = COUNT * PACK * packs.value;
  const auto place = team.place<u64>();
  take_turn();
  T sum = 0;
#pragma unroll 1
  for (u32 first = place.member; first < (place.row < size ? sets : 0);
       first += IN_FLIGHT * place.members) {
    sum += fold<Sum>(unrolled<IN_FLIGHT>([&](int item) {
      const u32 set = first + item * place.members;
      return set < sets ? partials[set * size + place.row] : 0;
    }));
  }
  sum = team.total<Sum, false>(sum);
  const u64 lane = packs.divide(place.row);
  const u64 column = (place.row - lane * packs.value) * PACK + lane % PACK;
  if (place.leads_block && place.row < size && column < width) {
    (lane < PACK ? of_weight : of_bias)[column] = convert<Element>(sum);
  }
}
