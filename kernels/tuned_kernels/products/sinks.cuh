// Where a product's totals go. A sink's `store` takes those of N neighbouring columns, which start
// at a multiple of N, and drops any that lie outside the result.
#pragma once

#include "dependent_launch.cuh"
#include "operands.cuh"
#include "rings.cuh"
#include "shared.cuh"

// A matrix of the batch, and which of the parts that its depth is split into.
template <typename Offset>
struct Job {
  Offset batch;
  u32 split;
};

// A tensor that is broadcast over the result. Flags for its zero strides let loads be shared, and
// PACK of its columns are one aligned access.
template <bool BY_ROW, bool BY_COLUMN, int PACK, typename Elements>
struct Broadcast {
  using Element = typename Elements::Element;

  Elements elements;

  template <typename Offset>
  INLINE auto* address(Offset batch, Offset row, Offset column) const {
    return elements.data + (elements.batch(batch) + (BY_ROW ? elements.rows(row) : 0) +
                            (BY_COLUMN ? elements.columns(column) : 0));
  }

  template <typename T, int N, typename Offset>
  INLINE Array<T, N> run(Offset batch, Offset row, Offset column) const {
    constexpr int AT_ONCE = N < PACK ? N : PACK;
    const auto packs = unrolled<N / AT_ONCE>([&](int i) {
      return load_pack<AT_ONCE>(address<Offset>(batch, row, column + i * AT_ONCE));
    });
    return unrolled<N>(
        [&](int i) { return convert<T>(Elements::resolve(packs[i / AT_ONCE][i % AT_ONCE])); });
  }
};

template <typename Passed>
struct Number {
  Passed value;

  template <typename T, int N>
  INLINE Array<T, N> run(u64, u64, u64) const {
    return unrolled<N>([&](int) { return convert<T>(value); });
  }
};

template <typename Element, int N>
struct Held {
  Array<Element, N> elements;

  template <typename T, int>
  INLINE Array<T, N> run(u64, u64, u64) const {
    return widened<T>(elements);
  }
};

enum class Activation { none, relu, gelu, silu, sigmoid, tanh };

// GELU in half the instructions of `Math`'s, since a sum's own error hides the far tail. The
// polynomial is a minimax fit to log2 P(Z > t). The chance is right to a relative 4e-6 up to
// t = 5.5, and beyond that falls from 2e-8 to zero.
INLINE float gelu_of_a_sum(float x) {
  const float t = Math<>::fabs(x);
  const float high =
      0.00845700765f + t * (-9.16786345e-4f + t * (5.97314261e-5f + t * -1.73435257e-6f));
  float tail = -1 + t * (-1.15120983f + t * (-0.458562287f + t * (-0.0538606013f + t * high)));
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
#else
  tail = Math<>::exp2(tail);
#endif
  return x * (x < 0 ? tail : 1 - tail);
}

template <Activation KIND, bool ROUGH, typename T>
INLINE T activated(T x) {
  if constexpr (KIND == Activation::gelu && ROUGH) return gelu_of_a_sum(x);
  if constexpr (KIND == Activation::relu) return x < 0 ? 0 : x;
  if constexpr (KIND == Activation::gelu) return Math<>::gelu(x);
  if constexpr (KIND == Activation::silu) return Math<ROUGH>::silu(x);
  if constexpr (KIND == Activation::sigmoid) return Math<ROUGH>::sigmoid(x);
  if constexpr (KIND == Activation::tanh) return Math<ROUGH>::tanh(x);
  return x;
}

// Calls `put(column, run)` for each run of PACK totals, or of all if there are fewer.
template <int PACK, typename Sizes, typename Offset, typename T, int N, typename Put>
INLINE void in_runs(const Sizes& sizes, Offset row, Offset column, const Array<T, N>& totals,
                    Put put) {
  constexpr int RUN = N < PACK ? N : PACK;
#pragma unroll
  for (int first = 0; first < N; first += RUN) {
    if (row >= sizes.m || column + first >= sizes.n) continue;
    put(column + first, unrolled<RUN>([&](int i) { return totals[first + i]; }));
  }
}

// out = activation(total × alpha × scale + beta × bias) + residual, rounded once. Any of the five
// may be `Absent`. PACK columns of `out` are one aligned access.
template <int PACK, Activation ACTIVATION, typename Ring, typename Out, typename Alpha,
          typename Scale, typename Beta, typename Bias, typename Residual>
struct Epilogue {
  using Element = typename Out::Element;
  using Offset = typename Out::Offset;
  using T = typename Ring::Value;

  Ring ring;
  Out out;
  Alpha alpha;
  Scale scale;
  Beta beta;
  Bias bias;
  Residual residual;

  // A kernel that has read the `bias` or the `residual` already passes that as `Held`.
  template <typename State, int N, typename GivenBias, typename GivenResidual>
  INLINE Array<Element, N> results(Offset batch, Offset row, Offset column,
                                   const Array<State, N>& totals, const GivenBias& bias,
                                   const GivenResidual& residual) const {
    return unrolled<N>([&](int i) {
      const auto read = [&](const auto& extra) {
        return extra.template run<T, N>(batch, row, column)[i];
      };
      T value = ring.result(totals[i]);
      if constexpr (is_given<Alpha>) value = value * read(alpha);
      if constexpr (is_given<Scale>) value = value * read(scale);
      if constexpr (is_given<Beta>) value = value + read(beta) * read(bias);
      if constexpr (is_given<Bias> && !is_given<Beta>) value = value + read(bias);
      value = activated<ACTIVATION, is_small_float<Element>>(value);
      if constexpr (is_given<Residual>) value = value + read(residual);
      return Out::resolve(convert<Element>(value));
    });
  }

  template <typename Sizes, typename Totals>
  INLINE void store(const Sizes& sizes, Job<Offset> job, Offset row, Offset column,
                    const Totals& totals) const {
    const Offset start = out.batch(job.batch) + out.rows(row);
    in_runs<PACK>(sizes, row, column, totals, [&](Offset first, const auto& run) {
      store_pack(out.data + (start + out.columns(first)),
                 results(job.batch, row, first, run, bias, residual));
    });
  }

  INLINE bool wants(Offset, Offset) const { return true; }
};

// The part above the diagonal, row after row, as `pdist` returns it.
template <typename Ring, typename Out>
struct Condensed {
  Ring ring;
  Out out;

  template <typename Sizes, typename Offset, typename Totals>
  INLINE void store(const Sizes& sizes, Job<Offset>, Offset row, Offset column,
                    const Totals& totals) const {
    const u64 start = row * (2 * u64(sizes.n) - row - 3) / 2 - 1;
    in_runs<1>(sizes, row, column, totals, [&](Offset each, const auto& run) {
      const auto result = convert<typename Out::Element>(ring.result(run[0]));
      if (each > row) *out.address({Offset(start + each)}) = out.resolve(result);
    });
  }

  // Whether anything of a tile from this row and below this column is stored.
  INLINE bool wants(u64 first_row, u64 end_column) const { return first_row < end_column; }
};

// Totals over parts of the depth, which `merge_splits` combines in a fixed order.
template <int PACK, typename State>
struct Partials {
  State* data;

  template <typename Sizes, typename Offset, typename Totals>
  INLINE void store(const Sizes& sizes, Job<Offset> job, Offset row, Offset column,
                    const Totals& totals) const {
    const u64 start = ((u64(job.split) * sizes.batch + job.batch) * sizes.m + row) * sizes.n;
    in_runs<PACK>(sizes, row, column, totals,
                  [&](Offset first, const auto& run) { store_pack(data + start + first, run); });
  }

  INLINE bool wants(u64, u64) const { return true; }
};

// Called at a kernel's start, it lets `merge_splits` be ready when the kernel ends.
template <typename Sink>
INLINE void ready_merge(const Sink&) {}
template <int PACK, typename State>
INLINE void ready_merge(const Partials<PACK, State>&) {
  take_turn();
}

// A dependent launch. `runs` has the dimensions n / RUN, m and batch. A block has so many `lanes`
// of runs, and for each a thread to every `share` of the splits.
template <int RUN, typename Sizes, typename Ring, typename Sink,
          typename Offset = typename Sizes::Offset>
__global__ void __launch_bounds__(512)
    merge_splits(Sizes sizes, Ring, Sink sink, Shape<Offset, 4> runs,
                 const typename Ring::State* partials, u32 splits, u32 share, u32 lanes) {
  using Totals = Each<Ring, typename Ring::State, RUN>;
  const Offset wanted = Offset(blockIdx.x) * lanes + threadIdx.x % lanes;
  const Offset number = wanted < runs.count ? wanted : 0;
  const auto at = runs.unravel(number);
  const u32 begin = threadIdx.x / lanes * share,
            end = begin + share < splits ? begin + share : splits;
  const auto read = [&](u32 split) {
    return load_pack<RUN>(partials + (u64(split) * runs.count + number) * RUN);
  };
  take_turn();
  auto totals = read(begin);
#pragma unroll 1
  for (u32 first = begin + 1; first < end; first += 16) {
    const auto others =
        unrolled<16>([&](int i) { return first + i < end ? read(first + i) : totals; });
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (first + i < end) totals = Totals::combine(totals, others[i]);
    }
  }
  if (share < splits) {
    auto* const of_threads = dynamic_shared<decltype(totals)>();
    of_threads[threadIdx.x] = totals;
    __syncthreads();
    if (begin > 0) return;
    for (u32 other = threadIdx.x + lanes; other < blockDim.x; other += lanes)
      totals = Totals::combine(totals, of_threads[other]);
  }
  if (wanted < runs.count) sink.store(sizes, Job<Offset>{at[2]}, at[1], at[0] * RUN, totals);
}
