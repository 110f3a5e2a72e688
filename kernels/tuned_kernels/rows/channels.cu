// Batch and group norms with a residual and an activation, and their gradients. `planes.cuh` says
// how threads map to the planes.
//
// Each direction is a sweep that leaves partial totals, a small step that combines them, and a
// sweep that writes the result. If a batch norm has few partials, that sweep's blocks each take the
// step for their own planes. Who adds what is fixed, so every run gives the same bits.
#include "../elementwise/derivatives.cuh"
#include "planes.cuh"

enum class Activated { none, relu, relu6, hardswish, silu, gelu };

template <Activated KIND, bool ROUGH>
struct Activation {
  static constexpr bool IS_RELU = KIND == Activated::relu;

  template <typename T>
  static INLINE T of(T y) {
    if constexpr (IS_RELU) return y < 0 ? 0 : y;
    if constexpr (KIND == Activated::relu6) return up_to_six(y);
    if constexpr (KIND == Activated::hardswish) return y * (up_to_six(y + 3) * T(1.0 / 6));
    if constexpr (KIND == Activated::silu) return Math<ROUGH>::silu(y);
    if constexpr (KIND == Activated::gelu) return Math<ROUGH>::gelu(y);
    return y;
  }

  template <typename T>
  static INLINE T through(T y, T grad) {
    if constexpr (IS_RELU) return y <= 0 ? 0 : grad;
    if constexpr (KIND == Activated::relu6) return y <= 0 || y >= 6 ? 0 : grad;
    if constexpr (KIND == Activated::hardswish) {
      return y <= -3 ? 0 : y < 3 ? grad * (y * T(1.0 / 3) + T(0.5)) : grad;
    }
    if constexpr (KIND == Activated::silu) return grad * Slopes<ROUGH>::silu_slope(y);
    if constexpr (KIND == Activated::gelu) return grad * Slopes<ROUGH>::gelu_slope(y);
    return grad;
  }

 private:
  template <typename T>
  static INLINE T up_to_six(T y) {
    return y < 0 ? 0 : y > 6 ? 6 : y;
  }
};

// Of N planes: how many elements each has had, their mean, and their squared distances from it.
// Only distances are ever squared, so a large mean does not cancel the variance.
template <typename T, int N>
struct Moments {
  T count;
  Array<T, N> mean, squares;
};

// Chan's rule for joining two sets.
struct Joined {
  template <typename M>
  static INLINE M identity() {
    return {};
  }

  template <typename T, int N>
  static INLINE Moments<T, N> combine(Moments<T, N> a, const Moments<T, N>& b) {
    const T count = a.count + b.count, share = count ? b.count / count : 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T gap = b.mean[i] - a.mean[i];
      a.mean[i] += gap * share;
      a.squares[i] += b.squares[i] + gap * (gap * (a.count * share));
    }
    a.count = count;
    return a;
  }
};

// Welford's update, a batch at a time.
struct Measure {
  static constexpr bool MIRRORED = false;

  template <typename S, typename In>
  static INLINE void apply(const S& sweep, const Grouping&, void* partials, const In& in) {
    using T = typename S::T;
    using Own = Moments<T, S::PLANES>;
    Own own = {};
    sweep.for_batches([&](auto first) {
      const auto batch = sweep.load(in, first);
      const auto with_batch = [&](Own moments) {
        Array<T, S::PACK> sums = {}, squares = {};
#pragma unroll
        for (int item = 0; item < S::ITEMS; ++item) {
          if (!sweep.has(first, item)) continue;
          const auto x = sweep.values(in, batch[item]);
          moments.count += S::PACK / S::PLANES;
#pragma unroll
          for (int i = 0; i < S::PACK; ++i) {
            const T distance = x[i] - moments.mean[S::plane_of(i)];
            sums[i] += distance;
            squares[i] += distance * distance;
          }
        }
        if constexpr (!S::ACROSS) sums[0] = fold<Sum>(sums), squares[0] = fold<Sum>(squares);
        const T share = 1 / moments.count;
#pragma unroll
        for (int i = 0; i < S::PLANES; ++i) {
          moments.mean[i] += sums[i] * share;
          moments.squares[i] += squares[i] - sums[i] * (sums[i] * share);
        }
        return moments;
      };
      // The first batch is measured from its first element, or if it is long from its own mean.
      if (own.count == 0) {
        const auto x = sweep.values(in, batch[0]);
        own.mean = unrolled<S::PLANES>([&](int i) { return x[i]; });
        if constexpr (!S::ACROSS) own.mean = with_batch(own).mean;
      }
      own = with_batch(own);
    });
    const auto part = [](const Own& total, int i) {
      return Moments<T, 1>{total.count, {{total.mean[i]}}, {{total.squares[i]}}};
    };
    sweep.template leave<Joined>(own, static_cast<Moments<T, 1>*>(partials), part);
  }
};

// The partials that a thread of a small step reads at once. A warp so takes in one trip those of
// two blocks on each multiprocessor.
constexpr int PARTIALS_IN_FLIGHT = 10;

template <typename T>
INLINE bool is_finite(const Moments<T, 1>& moments) {
  return moments.squares[0] - moments.squares[0] == 0;
}

// The running statistics, whose new values may take the place of the old.
template <typename Mean, typename Variance, typename NewMean, typename NewVariance>
struct Running {
  double momentum;
  Mean means;
  Variance variances;
  NewMean new_means;
  NewVariance new_variances;

  // Moves a channel's towards those of `count` elements. The variance is unbiased here.
  INLINE void blend(u64 channel, double count, double mean, double deviation) const {
    const auto old_mean = means.read({channel});
    const auto old_variance = variances.read({channel});
    const auto move = [&](const auto& to, auto old, double weighted) {
      const double kept = (1 - momentum) * convert<double>(old);
      *to.address({channel}) = to.resolve(convert<decltype(old)>(kept + weighted));
    };
    move(new_means, old_mean, momentum * mean);
    move(new_variances, old_variance, momentum * (count / (count - 1)) * deviation * deviation);
  }
};

// Each group's mean and standard deviation. Unlike the variance, that always fits. A group whose
// squares overflow is measured again at a smaller scale, which is a power of two and so exact.
template <typename T, typename Rows, typename Columns, typename In, typename Tracked>
struct Conclude {
  using Own = Moments<T, 1>;

  const void* partials;
  T *mean, *deviation;
  Rows rows;
  Columns columns;
  In in;
  Tracked running;

  INLINE void apply(const Team& team, const Place<u64>& place, const Grouping& grouping) const {
    const u64 planes = place.row < grouping.groups() ? grouping.per_group.value : 0;
    const u64 count = planes * grouping.blocks;
    const Own* const first = static_cast<const Own*>(partials) + place.row * count;
    Own own = {};
#pragma unroll 1
    for (u64 start = place.member; start < count; start += PARTIALS_IN_FLIGHT * place.members) {
      const auto batch = unrolled<PARTIALS_IN_FLIGHT>([&](int item) {
        const u64 number = start + item * place.members;
        return number < count ? first[number] : Own{};
      });
      own = Joined::combine(own, fold<Joined>(batch));
    }
    own = team.total<Joined, false>(own);

    T shrink = 1;
    if constexpr (!same_type<typename In::Element, Half>) {
      // Lanes join in different orders, so only one may decide for its team.
      const bool overflows = shuffle(u32(!is_finite(own)), lane_id() - place.member);
      if (__any_sync(ALL_LANES, overflows)) {
        constexpr T SMALL = sizeof(T) == 4 ? 0x1p-96 : 0x1p-768;
        Own again = {};
#pragma unroll 1
        for (u64 plane = 0; plane < (overflows ? planes : 0); ++plane) {
          const auto row = in.row(rows.unravel(place.row * planes + plane));
#pragma unroll 1
          for (u64 i = place.member; i < columns.count && is_finite(again); i += place.members) {
            const T x = convert<T>(row.read(columns.unravel(i)));
            again = Joined::combine(again, Own{1, {{x * SMALL}}, {}});
          }
        }
        again = team.total<Joined, false>(again);
        if (overflows) own = again, shrink = SMALL;
      }
    }
    if (!place.leads_block || !planes) return;
    const T squares = own.squares[0] < 0 ? 0 : own.squares[0];
    const T centre = own.mean[0] / shrink;
    const T spread = Math<>::sqrt(squares / T(grouping.count)) / shrink;
    mean[place.row] = centre, deviation[place.row] = spread;
    if constexpr (is_given<Tracked>) {
      if (place.block == 0) running.blend(place.row, grouping.count, centre, spread);
    }
  }
};

// Of the gradient that reaches the norm: something of itself, and of it times the normalised input.
template <typename T>
using Pair = Array<T, 2>;

template <typename T, typename Vector>
INLINE T read_or(T neutral, const Vector& vector, u64 place) {
  if constexpr (is_given<Vector>) neutral = convert<T>(vector.read({place}));
  return neutral;
}

// What a plane's elements are rewritten by. Halves of two numbers never overflow their difference.
template <typename T>
struct Plane {
  T half_mean, factor, weight, bias, shift, tilt;

  INLINE T normalised(T x) const { return fma(x, T(0.5), -half_mean) * factor; }
  INLINE T weighted(T z) const { return fma(z, weight, bias); }
  INLINE T over_deviation(T value) const { return value * T(0.5) * factor; }
};

// `spread` is the running variance if FROZEN, and otherwise the measured standard deviation.
template <bool FROZEN, typename Mean, typename Spread, typename Weight, typename Bias>
struct Parameters {
  Mean mean;
  Spread spread;
  Weight weight;
  Bias bias;

  template <typename T>
  INLINE Plane<T> of(const Grouping& grouping, u64 plane) const {
    const u64 group = grouping.per_group.divide(plane), channel = grouping.channel_of(plane);
    const T given = read_or(T(0), spread, group), eps = grouping.eps;
    const T deviation =
        FROZEN ? Math<>::sqrt(given + eps) : Math<>::hypot(given, Math<>::sqrt(eps));
    return {read_or(T(0), mean, group) / 2, 2 / deviation, read_or(T(1), weight, channel),
            read_or(T(-0.0), bias, channel)};
  }
};

template <typename Act>
struct Normalise {
  static constexpr bool MIRRORED = true;

  template <typename S, typename Given, typename In, typename Residual, typename Out>
  static INLINE void apply(const S& sweep, const Grouping& grouping, const Given& parameters,
                           const In& in, const Residual& residual, const Out& out) {
    const auto planes = sweep.for_planes(
        [&](u64 plane) { return parameters.template of<typename S::T>(grouping, plane); });
    sweep.for_batches([&](auto first) {
      const auto inputs = sweep.load(in, first);
      const auto residuals = sweep.load(residual, first);
#pragma unroll
      for (int item = 0; item < S::ITEMS; ++item) {
        const auto x = sweep.values(in, inputs[item]);
        const auto added = sweep.values(residual, residuals[item]);
        sweep.store(out, first, item, [&](int i) {
          const auto& plane = planes[S::plane_of(i)];
          return Act::of(plane.weighted(plane.normalised(x[i])) + added[i]);
        });
      }
    });
  }
};

// Totals the gradient that reaches the norm. The activation's input is found again.
//
// With a residual, `saved` is that, or for ReLU the result, and the gradient goes to `of_residual`.
// With FROZEN statistics the input's gradient needs no totals, and goes to `of_input` at once.
template <typename Act>
struct Total {
  static constexpr bool MIRRORED = false;

  template <typename S, typename Given, typename In, typename Grad, typename Saved,
            typename OfResidual, typename OfInput>
  static INLINE void apply(const S& sweep, const Grouping& grouping, const Given& parameters,
                           void* partials, const In& in, const Grad& grad, const Saved& saved,
                           const OfResidual& of_residual, const OfInput& of_input) {
    using T = typename S::T;
    const auto planes =
        sweep.for_planes([&](u64 plane) { return parameters.template of<T>(grouping, plane); });
    Array<T, 2 * S::PLANES> own = {};
    sweep.for_batches([&](auto first) {
      const auto inputs = sweep.load(in, first);
      const auto grads = sweep.load(grad, first);
      const auto kept = sweep.load(saved, first);
#pragma unroll
      for (int item = 0; item < S::ITEMS; ++item) {
        const auto x = sweep.values(in, inputs[item]), other = sweep.values(saved, kept[item]);
        auto g = sweep.values(grad, grads[item]);
        const bool counts = sweep.has(first, item);
#pragma unroll
        for (int i = 0; i < S::PACK; ++i) {
          const int at = S::plane_of(i);
          const T z = planes[at].normalised(x[i]);
          const T y =
              Act::IS_RELU && is_given<Saved> ? other[i] : planes[at].weighted(z) + other[i];
          g[i] = Act::through(y, g[i]);
          if constexpr (is_given<OfResidual>) {  // The next sweep reads it as it is stored.
            g[i] = convert<T>(convert<typename OfResidual::Element>(g[i]));
          }
          if (counts) own[2 * at] += g[i], own[2 * at + 1] += g[i] * z;
        }
        sweep.store(of_residual, first, item, [&](int i) { return g[i]; });
        sweep.store(of_input, first, item, [&](int i) {
          return planes[S::plane_of(i)].over_deviation(g[i] * planes[S::plane_of(i)].weight);
        });
      }
    });
    const auto part = [](const auto& all, int i) { return Pair<T>{{all[2 * i], all[2 * i + 1]}}; };
    sweep.template leave<Each<Sum, T, 2 * S::PLANES>>(own, static_cast<Pair<T>*>(partials), part);
  }
};

// The first teams each total a channel, for the bias and the weight. The rest each find a group's
// weighted `means`. IN_BATCH the groups are the channels, and the first teams do both.
template <bool IN_BATCH, typename T, typename Offset, typename Weight, typename OfWeight,
          typename OfBias>
struct Gather {
  const void* partials;
  void* means;
  Divisor<Offset> blocks;
  Weight weight;
  OfWeight* of_weight;
  OfBias* of_bias;

  INLINE void apply(const Team& team, const Place<u64>& place, const Grouping& grouping) const {
    const u64 channels = grouping.channels.value, group = place.row - channels;
    const bool is_channel = place.row < channels;
    const bool is_group = !IN_BATCH && !is_channel && group < grouping.groups();
    const T own_weight = IN_BATCH && is_channel ? read_or(T(1), weight, place.row) : 1;
    const u64 samples = IN_BATCH ? 1 : grouping.channels.divide(grouping.planes);
    const u64 planes = is_channel ? samples : is_group ? grouping.per_group.value : 0;
    const u64 first = is_channel ? place.row : group * planes, channel = grouping.channel_of(first);
    const Pair<T>* const parts = static_cast<const Pair<T>*>(partials) + first * blocks.value;
    const u64 gap = is_channel ? (channels - 1) * blocks.value : 0;  // Between two planes' parts.
    const Offset count = planes * grouping.blocks;
    Pair<T> own = {};
#pragma unroll 1
    for (Offset start = place.member; start < count; start += PARTIALS_IN_FLIGHT * place.members) {
      const auto batch = unrolled<PARTIALS_IN_FLIGHT>([&](int item) {
        const bool exists = start + item * place.members < count;
        const Offset number = start + (exists ? item * place.members : 0),
                     nth = IN_BATCH ? 0 : blocks.divide(number);
        const Pair<T> part = load_pack<2>(parts[number + nth * gap].items);
        const T factor = IN_BATCH || is_channel ? 1 : read_or(T(1), weight, channel + nth);
        return Pair<T>{{exists ? part[0] * factor : 0, exists ? part[1] * factor : 0}};
      });
      own = Each<Sum, T, 2>::combine(own, fold<Each<Sum, T, 2>>(batch));
    }
    own = team.total<Each<Sum, T, 2>, false>(own);
    if (!place.leads_block) return;
    if (is_channel && place.block == 0) {
      of_bias[place.row] = convert<OfBias>(own[0]);
      of_weight[place.row] = convert<OfWeight>(own[1]);
    }
    if (IN_BATCH ? is_channel : is_group) {
      const T count = grouping.count;
      const Pair<T> found = {{own[0] / count * own_weight, own[1] / count * own_weight}};
      static_cast<Pair<T>*>(means)[IN_BATCH ? place.row : group] = found;
    }
  }
};

template <typename Act>
struct Differentiate {
  static constexpr bool MIRRORED = true;

  template <typename S, typename Given, typename In, typename Grad, typename Out>
  static INLINE void apply(const S& sweep, const Grouping& grouping, const Given& parameters,
                           const void* means, const In& in, const Grad& grad, const Out& out) {
    using T = typename S::T;
    const auto planes = sweep.for_planes([&](u64 number) {
      auto plane = parameters.template of<T>(grouping, number);
      const auto mean = static_cast<const Pair<T>*>(means)[grouping.per_group.divide(number)];
      plane.shift = mean[0], plane.tilt = mean[1];
      return plane;
    });
    sweep.for_batches([&](auto first) {
      const auto inputs = sweep.load(in, first);
      const auto grads = sweep.load(grad, first);
#pragma unroll
      for (int item = 0; item < S::ITEMS; ++item) {
        const auto x = sweep.values(in, inputs[item]), g = sweep.values(grad, grads[item]);
        sweep.store(out, first, item, [&](int i) {
          const auto& plane = planes[S::plane_of(i)];
          const T z = plane.normalised(x[i]), own = Act::through(plane.weighted(z), g[i]);
          return plane.over_deviation(own * plane.weight - plane.shift - z * plane.tilt);
        });
      }
    });
  }
};
