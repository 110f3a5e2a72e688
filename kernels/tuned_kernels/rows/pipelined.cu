// The gradient of a layer or RMS norm and of its parameters, for many dense rows.
//
// One block stays on each multiprocessor, and its crews take row after row. A thread keeps to its
// columns, so its weights and their totals never leave the registers. It copies its part of the
// next STAGES rows into shared memory, which keeps memory busy while the crew finds its sums.
//
// RAGGED rows follow one another with no gap, and start anywhere in a pack. A crew's rows lie a
// multiple of PACK apart, so they all start alike. Its first and last packs reach into other rows.
#include "differentiate.cu"

constexpr int MOST_WARPS = 20, THREAD_VALUES = 16;

// The `span` neighbouring threads that share a row: a power of two up to a warp, or whole warps.
class Crew {
 public:
  using Sums = Array<float, 4>;

  const u32 span, number, member;

  INLINE explicit Crew(const Divisor<u32>& by_span)
      : span(by_span.value),
        number(by_span.divide(threadIdx.x)),
        member(threadIdx.x - number * span) {}

  // Every thread of the block calls it, and all of a crew get the same bits. Sums after the first N
  // are zero.
  template <int N>
  INLINE Sums total(Sums own) {
    if (span < WARP) {
#pragma unroll 1
      for (u32 step = 1; step < span; step *= 2) {
#pragma unroll
        for (int i = 0; i < N; ++i) own[i] += shuffle_xor(own[i], step);
      }
      return own;
    }
    // Each sum goes to a quarter of the warp, which takes a third of the shuffles.
    const u32 quarter = lane_id() / 8, place = lane_id() % 8;
    float sum = over_quarter(traded(traded(own[0], own[1], 8), traded(own[2], own[3], 8), 16));
    if (span > WARP) {
      turn ^= 1;  // With two sets of places, one barrier is enough.
      if (place == 0) posted()[warp_id()][quarter] = sum;
      meet();
      const u32 warps = span / WARP;
      const Sums* const own_place = posted() + number * warps + place;
      const auto of = [&](u32 later) {
        return place + later < warps ? own_place[later][quarter] : 0;
      };
      sum = over_quarter(of(0) + of(8));
    }
    return unrolled<4>([&](int i) { return i < N ? shuffle(sum, 8 * i) : 0; });
  }

 private:
  u32 turn = 0;

  INLINE Sums* posted() const {
    __shared__ Sums places[2][MOST_WARPS];
    return places[turn];
  }

  // Each crew has a barrier of its own, so that one computes while another waits.
  INLINE void meet() const {
#ifdef __CUDA_ARCH__
    asm volatile("bar.sync %0, %1;" ::"r"(number + 1), "r"(span) : "memory");
#else
    __syncthreads();
#endif
  }

  // Of two lanes that are `step` apart, the lower gets the sum of their `a`s and the other of `b`s.
  static INLINE float traded(float a, float b, u32 step) {
    const bool is_upper = lane_id() & step;
    return (is_upper ? b : a) + shuffle_xor(is_upper ? a : b, step);
  }

  static INLINE float over_quarter(float own) { return warp_reduce<Sum, 8>(own); }
};

// A thread's packs of STAGES rows of one tensor, in shared memory that no other thread reads.
template <typename Given, int PACK, int STAGES, int THREADS>
struct Queue;

template <int PACK, int STAGES, int THREADS>
struct Queue<Absent, PACK, STAGES, THREADS> {
  char* end;

  template <typename... Unused>
  INLINE void request(const Unused&...) const {}
  template <typename... Unused>
  INLINE void fetch(const Unused&...) const {}
  INLINE Array<float, PACK> read(u32, int) const {
    return unrolled<PACK>([](int) { return -0.0f; });
  }
};

template <Access ACCESS, typename View, int PACK, int STAGES, int THREADS>
struct Queue<Operand<ACCESS, View>, PACK, STAGES, THREADS> {
  using Stored = Word<PACK * sizeof(typename View::Element)>;
  static constexpr int ITEMS = THREAD_VALUES / PACK;

  Stored* own;
  char* end;

  INLINE Queue(char* start)
      : own(reinterpret_cast<Stored*>(start) + threadIdx.x),
        end(start + STAGES * ITEMS * THREADS * sizeof(Stored)) {}

  template <typename Row>
  INLINE void request(u32 slot, int item, const Row& row, int column) const {
    stage(place(slot, item), reinterpret_cast<const Stored*>(row.view.data + column));
  }

  // For a pack that reaches out of the tensor.
  template <typename Row>
  INLINE void fetch(u32 slot, int item, const Row& row, u32 column, u32 width) const {
    using Element = typename View::Element;
    const auto each = [&](u32 i) {
      return column + i < width ? row.view.data[column + i] : Element{};
    };
    *place(slot, item) = bit_cast<Stored>(unrolled<PACK>(each));
  }

  INLINE Array<float, PACK> read(u32 slot, int item) const {
    const auto stored = bit_cast<Array<typename View::Element, PACK>>(Stored(*place(slot, item)));
    return widened<float>(unrolled<PACK>([&](int i) { return View::Row::resolve(stored[i]); }));
  }

 private:
  INLINE Stored* place(u32 slot, int item) const { return own + (slot * ITEMS + item) * THREADS; }
};

// Ends the requests of one row.
INLINE void close_requests() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's rows but the last LATER.
template <int LATER>
INLINE void await_requests() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
#endif
}

// Whether to take a path that has a crew's barrier. The emulator has only the block's, so there all
// crews take it.
INLINE bool any_crew(bool needs_it) {
#ifdef __CUDA_ARCH__
  return any_row(needs_it);
#else
  return true;
#endif
}

// What a row's gradient is found by, from its distances to some origin.
template <bool CENTRED>
struct RowSlopes {
  float offset, variance, factor, shift, along, tilt;

  // The sums are those of the squared distances, of the distances times the weighted gradient, and
  // if CENTRED of the distances and of that gradient.
  INLINE RowSlopes(const Crew::Sums& sums, float share, float eps) {
    offset = CENTRED ? sums[2] * share : 0, shift = CENTRED ? sums[3] * share : 0;
    variance = sums[0] * share - offset * offset;
    factor = Math<>::rsqrt(variance + eps);
    along = sums[1] * share;
    tilt = (along - offset * shift) * factor;
  }

  // Whether the origin is so far from the mean that the variance has lost digits.
  INLINE bool is_far() const { return CENTRED && !(offset * offset <= variance); }

  // Whether nothing overflowed, underflowed or cancelled, nor will on the way to the result.
  INLINE bool are_sound(float eps) const {
    constexpr float HUGE_SUM = LARGEST_FINITE<float> * 0x1p-48f;
    const bool fits = (variance <= LARGEST_FINITE<float>)&(variance + eps >= 0x1p-48f);
    const bool is_tiny = (along != 0) & is_within(along, 0x1p-100f);
    return fits & !is_far() & !is_tiny & is_within(shift, HUGE_SUM) & is_within(tilt, HUGE_SUM);
  }
};

template <typename Formula>
constexpr bool IS_CENTRED = same_type<Formula, NormGradient<true>>;

// Each block leaves one set of `ColumnTotals` in `partials`.
template <typename Formula, int PACK, bool RAGGED, int STAGES, int THREADS, typename Rows,
          typename Columns, typename Saved, typename Grad, typename Weight, typename Added,
          typename Out, typename Rounded>
__global__ void __launch_bounds__(THREADS, 1)
    differentiate_in_stages(Divisor<u32> span, Rows rows, Columns columns, double given_eps,
                            float* partials, Saved saved, Grad grad, Weight weight, Added added,
                            Out out, Rounded rounded) {
  using Offset = typename Rows::Offset;
  using Pack = Array<float, PACK>;
  constexpr bool CENTRED = IS_CENTRED<Formula>;
  constexpr bool REREADS = THREADS > 512;  // So many threads have no registers to keep the row.
  constexpr int ITEMS = THREAD_VALUES / PACK, COUNT = 1 + CENTRED;
  Crew crew(span);
  const u32 crews = span.divide(blockDim.x), width = columns.count;
  const Offset first_row = Offset(blockIdx.x) * crews, stride = Offset(gridDim.x) * crews;
  const u32 skew = RAGGED ? (reinterpret_cast<u64>(out.data) / sizeof(*out.data) +
                             (first_row + crew.number) * width) %
                                PACK
                          : 0;
  // A column before the row's start wraps around, and so is not inside it either.
  const auto column_of = [&](int item) { return (crew.member + item * crew.span) * PACK - skew; };
  const auto is_inside = [&](int item, int i) { return column_of(item) + i < width; };
  const auto has = [&](int item) {
    return is_inside(item, 0) || (RAGGED && is_inside(item, PACK - 1));
  };
  const auto is_cut = [&](int item) {
    return RAGGED && is_inside(item, 0) != is_inside(item, PACK - 1);
  };

  const Queue<Saved, PACK, STAGES, THREADS> inputs{dynamic_shared<char>()};
  const Queue<Grad, PACK, STAGES, THREADS> grads{inputs.end};
  const Queue<Added, PACK, STAGES, THREADS> bypassed{grads.end};
  const auto request = [&](u32 slot, Offset row) {
    if (row < rows.count) {
      const auto at = rows.unravel(row);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        if (!has(item)) continue;
        if (is_cut(item) && (row == 0 || row == rows.count - 1)) {
          inputs.fetch(slot, item, saved.row(at), column_of(item), width);
          grads.fetch(slot, item, grad.row(at), column_of(item), width);
          bypassed.fetch(slot, item, added.row(at), column_of(item), width);
          continue;
        }
        inputs.request(slot, item, saved.row(at), column_of(item));
        grads.request(slot, item, grad.row(at), column_of(item));
        bypassed.request(slot, item, added.row(at), column_of(item));
      }
    }
    close_requests();
  };
  take_turn();
#pragma unroll 1
  for (u32 slot = 0; slot < STAGES; ++slot) request(slot, first_row + crew.number + slot * stride);

  const Window<PACK, Columns> window = {columns, width};
  const Window<1, Columns> singly = {columns, width};
  const auto weights = unrolled<ITEMS>([&](int item) {
    const auto own = weight.row(typename Rows::Position{});
    const auto each = [&](int i) { return singly.read_or(1.0f, own, column_of(item) + i)[0]; };
    return RAGGED ? unrolled<PACK>(each) : window.read_or(1.0f, own, column_of(item));
  });
  const float share = 1 / float(width), eps = given_eps;
  Array<Pack, ITEMS> of_weight = {}, of_bias = {};
  u32 slot = 0;
#pragma unroll 1
  for (Offset first = first_row; first < rows.count; first += stride) {
    const Offset row = first + crew.number;
    const bool has_row = row < rows.count;
    const auto holds = [&](int item) { return has_row && has(item); };
    const auto read = [&](const auto& queue) {
      return unrolled<ITEMS>([&](int item) { return queue.read(slot, item); });
    };
    await_requests<STAGES - 1>();
    auto x = read(inputs);
    auto g = read(grads);

    const auto measure = [&] {
      Crew::Sums sums = {};
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        if (is_cut(item)) {
#pragma unroll
          for (int i = 0; i < PACK; ++i) {
            if (!is_inside(item, i)) x[item][i] = g[item][i] = 0;
          }
        }
        Crew::Sums own = {};
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
          const float weighted = g[item][i] * weights[item][i];
          own[0] += x[item][i] * x[item][i], own[1] += x[item][i] * weighted;
          if constexpr (CENTRED) own[2] += x[item][i], own[3] += weighted;
        }
#pragma unroll
        for (int i = 0; i < 2 * COUNT; ++i) sums[i] += holds(item) ? own[i] : 0;
      }
      return RowSlopes<CENTRED>(crew.total<2 * COUNT>(sums), share, eps);
    };
    // Most rows are near enough to zero. The others are measured again from their mean.
    auto slopes = measure();
    float origin = 0;
    if (CENTRED && __builtin_expect(any_crew(slopes.is_far()), false)) {
      origin = slopes.is_far() ? slopes.offset : 0;
      if constexpr (REREADS) x = read(inputs), g = read(grads);
#pragma unroll
      for (int i = 0; i < THREAD_VALUES; ++i) x[i / PACK][i % PACK] -= origin;
      slopes = measure();
    }

    // `slope(weight, g, z)` is the gradient of an element that was normalised to z.
    const auto finish = [&](int item, const Pack& z, const Pack& g, auto slope) {
      const Pack others = bypassed.read(slot, item);
      const auto at = rows.unravel(row);
      const Pack results = unrolled<PACK>([&](int i) {
        of_weight[item][i] += g[i] * z[i];
        of_bias[item][i] += g[i];
        return slope(weights[item][i], g[i], z[i]) + others[i];
      });
      if (is_cut(item)) {
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
          write_both(singly, column_of(item) + i, out.row(at), rounded.row(at),
                     [&](int) { return results[i]; });
        }
      } else {
        write_both(window, column_of(item), out.row(at), rounded.row(at),
                   [&](int i) { return results[i]; });
      }
    };
    if (__builtin_expect(!any_row(has_row && !slopes.are_sound(eps)), true)) {
      const float moved = -slopes.offset * slopes.factor;
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        if (!holds(item)) continue;
        if constexpr (REREADS) {
          x[item] = inputs.read(slot, item), g[item] = grads.read(slot, item);
#pragma unroll
          for (int i = 0; i < PACK * CENTRED; ++i) x[item][i] -= origin;
        }
        const auto z = unrolled<PACK>([&](int i) {
          return CENTRED ? fma(x[item][i], slopes.factor, moved) : x[item][i] * slopes.factor;
        });
        finish(item, z, g[item], [&](float w, float g, float z) {
          return (g * w - slopes.shift - z * slopes.tilt) * slopes.factor;
        });
      }
    } else {
      // Each warp measures the row again by itself, from memory and with the general kernel's care.
      const u32 lanes = crew.span < WARP ? crew.span : WARP;
      const Team warp = {{lanes}, {1}};
      const auto in_frame = [&](const auto& whole, const auto& frame) {
        float unit;
        Array<float, 2> means;
        Formula::with_means(whole, frame, [&](const auto&, float found_unit, auto found_means) {
          unit = found_unit, means = found_means;
        });
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
          if (!holds(item)) continue;
          const Pack stored = inputs.read(slot, item);
          const auto z = unrolled<PACK>([&](int i) { return frame.normalised(stored[i]); });
          finish(item, z, grads.read(slot, item), [&](float w, float g, float z) {
            return frame.over_deviation(g * unit * w - means[0] - z * means[1]) * (1 / unit);
          });
        }
      };
      with_row<Holding<float, PACK, 1, Kept::in_memory, RAGGED, NoCluster>, GradientTensors>(
          warp, {row, crew.member % WARP, lanes}, rows, columns,
          [&](const auto& whole) { Frame<float, CENTRED>::measure(whole, given_eps, in_frame); },
          saved, grad, weight, added, out, rounded);
    }
    asm volatile("" ::: "memory");  // The slot has been read.
    request(slot, row + STAGES * stride);
    slot = slot + 1 < STAGES ? slot + 1 : 0;
  }

  const u32 packs = (width + PACK - 1) / PACK, size = COUNT * PACK * packs;
  float* const of_block = dynamic_shared<float>();
  const ColumnTotals<float, PACK, COUNT> totals = {of_block + crew.number * size, packs};
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (!has(item)) continue;
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (RAGGED && !is_inside(item, i)) continue;
      totals.data[totals.place(0, column_of(item) + i)] = of_weight[item][i];
      if constexpr (CENTRED) totals.data[totals.place(1, column_of(item) + i)] = of_bias[item][i];
    }
  }
  __syncthreads();
#pragma unroll 4
  for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
    float sum = of_block[i];
    for (u32 other = 1; other < crews; ++other) sum += of_block[other * size + i];
    partials[u64(blockIdx.x) * size + i] = sum;
  }
}
