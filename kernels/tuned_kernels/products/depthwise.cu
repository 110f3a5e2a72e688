// A convolution in which each output channel reads one input channel.
//
// There is nothing for a tile to share, so a thread keeps its channel's filter in registers and
// walks down a strip of WIDTH results. It reads each line under the strip once, and adds it to all
// the rows of results that are still open, while the next line is on its way. Neighbouring threads
// take neighbours in the output, so both memory formats coalesce, unless the planes are so small
// that a warp is spread over many. Those pass through shared memory on their way in and out.
#include "collectives.cuh"
#include "guarded_load.cuh"
#include "rows.cuh"
#include "shared.cuh"

constexpr u32 THREADS = 128;

// A line under a strip. It is read in aligned packs, the first of which starts LEAD elements early.
template <int TAPS_, int STRIDE_, int DILATION, int WIDTH_, int PACK_, int LEAD_>
struct Across {
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_, WIDTH = WIDTH_, PACK = PACK_, LEAD = LEAD_;

  static constexpr int place(int result, int tap) {
    return LEAD + result * STRIDE + tap * DILATION;
  }
  static constexpr int PACKS = place(WIDTH - 1, TAPS - 1) / PACK + 1;

  static constexpr bool uses(int pack) {
    bool is_used = STRIDE <= TAPS && DILATION == 1;
    for (int n = 0; n < WIDTH * TAPS && !is_used; ++n)
      is_used = place(n % WIDTH, n / WIDTH) / PACK == pack;
    return is_used;
  }
};

// The lines of a strip are a dilation apart, and its rows of results STRIDE lines. Each step of the
// walk reads so many LINES, and closes the oldest of the OPEN rows.
template <int TAPS_, int STRIDE_>
struct Down {
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_;
  static constexpr int LINES = STRIDE < TAPS ? STRIDE : TAPS, OPEN = (TAPS - 1) / STRIDE + 1;
};

template <typename Offset>
struct Extent {
  Offset input, output, padding;
};

// A strip has `height` rows of results, and `woven` strips lie through one another.
template <typename Offset>
struct Strips {
  Divisor<Offset> woven;
  Offset height, stride, dilation;
};

// The PLANES of a block in a dense tensor, which start at a multiple of 16 bytes, and their room in
// shared memory.
template <int PLANES, typename Element>
struct Staged {
  Element *tensor, *room;
  u32 plane, planes;  // The elements of one, and how many the tensor has.

  // Where the tensor would start if all of it were in shared memory.
  INLINE Element* origin() const { return room - u64(first()) * plane; }
  INLINE Element* end() const { return room + PLANES * plane; }

  template <typename Copy>
  INLINE void each(Copy copy) const {
    constexpr u32 N = 16 / sizeof(Element);
    const u32 count = (planes - first() < PLANES ? planes - first() : PLANES) * plane;
    Element* const start = tensor + u64(first()) * plane;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count / N; i += THREADS)
      copy(reinterpret_cast<Word<16>*>(room) + i, reinterpret_cast<Word<16>*>(start) + i);
    if (const u32 i = count / N * N + threadIdx.x; i < count) copy(room + i, start + i);
  }

 private:
  static INLINE u32 first() { return blockIdx.x * PLANES; }
};

// Lanes would each read their own filter, a line of memory apart. So LANES of them read one filter
// together, and hand it over in shared memory.
template <typename T, int TAPS_X, int TAPS, bool FLIPPED, typename Weight, typename Offset>
INLINE Array<T, TAPS> read_filter(const Weight& weight, Offset channel) {
  constexpr int LANES = TAPS > 16 ? 32 : TAPS > 8 ? 16 : TAPS > 4 ? 8 : 4;
  auto* const shared = dynamic_shared<typename Weight::Element>() + warp_id() * WARP * TAPS;
  const u32 first_owner = lane_id() / LANES * LANES;
  const auto starts =
      unrolled<LANES>([&](int i) { return shuffle(channel * weight.strides[3], first_owner + i); });
  const auto stored = unrolled<(TAPS + LANES - 1) / LANES>([&](int round) {
    const u32 wanted = round * LANES + lane_id() % LANES, tap = wanted < TAPS ? wanted : 0;
    const Offset offset = tap % TAPS_X * weight.strides[0] + tap / TAPS_X * weight.strides[1];
    return unrolled<LANES>([&](int i) { return weight.data[starts[i] + offset]; });
  });
#pragma unroll
  for (int round = 0; round * LANES < TAPS; ++round) {
    const u32 tap = round * LANES + lane_id() % LANES;
#pragma unroll
    for (int i = 0; i < LANES; ++i) {
      if (tap < TAPS) shared[(first_owner + i) * TAPS + tap] = stored[round][i];
    }
  }
  __syncwarp();
  return unrolled<TAPS>([&](int i) {
    return convert<T>(weight.resolve(shared[lane_id() * TAPS + (FLIPPED ? TAPS - 1 - i : i)]));
  });
}

// Tensors have the dimensions x, y, channel and image, and `weight` x, y, 1 and channel. `threads`
// has them in the output's order. A STEP along x, unless it is zero, is known and so costs nothing.
// PLANES is zero unless they are staged. A FLIPPED filter is read backwards.
template <typename T, bool CHANNELS_LAST, int PLANES, int IN_STEP, int OUT_STEP, int OUT_PACK,
          int BLOCKS, bool FLIPPED, typename X, typename Y, typename In, typename Weight,
          typename Bias, typename Out, typename Offset>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    convolve_depthwise(In in, Weight weight, Bias bias, Out out, Shape<Offset, 4> threads,
                       Extent<Offset> x, Extent<Offset> y, Strips<Offset> strips,
                       Divisor<Offset> multiplier) {
  using Element = typename In::Element;
  using Row = Array<T, X::WIDTH>;
  const Offset number = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  const auto at = threads.unravel(number < threads.count ? number : 0);
  const Offset channel = at[CHANNELS_LAST ? 0 : 2], left = at[CHANNELS_LAST] * X::WIDTH;
  const Offset strip = at[CHANNELS_LAST + 1], woven = strips.woven.value;
  const Offset top = strip + strips.woven.divide(strip) * woven * (strips.height - 1);
  const Offset below = top < y.output ? strips.woven.divide(y.output - 1 - top) + 1 : 0;
  const i32 height = number >= threads.count ? 0 : below < strips.height ? below : strips.height;

  const u32 planes = threads.sizes[2].value * threads.sizes[3].value;
  Element* const room = dynamic_shared<Element>() + THREADS * X::TAPS * Y::TAPS;
  const Staged<PLANES, Element> inputs = {in.data, room, u32(x.input * y.input), planes};
  const Staged<PLANES, Element> outputs = {out.data, inputs.end(), u32(x.output * y.output),
                                           planes};
  if constexpr (PLANES > 0) {
    inputs.each([](auto* shared, auto* global) { stage(shared, global); });
    in.data = inputs.origin();
    out.data = outputs.origin();
  }

  const i64 step = IN_STEP ? IN_STEP : in.strides[0];
  const i64 first_column = i64(left) * X::STRIDE - x.padding - X::LEAD;
  const i64 first_row = i64(top) * strips.stride - y.padding;
  const auto* const corner =
      in.address({0, 0, multiplier.divide(channel), at[3]}) + first_column * step;
  const auto row_of = [&](i32 turn, int line) {
    return first_row + (i64(turn) * Y::STRIDE + line) * i64(strips.dilation);
  };
  // Turns that would read only the padding above or below the image are left out.
  i32 turn = 0, end = height ? height + Y::OPEN - 1 : 0;
  while (turn < Y::OPEN - 1 && row_of(turn, Y::LINES - 1) < 0) ++turn;
  while (end > height && row_of(end - 1, 0) >= i64(y.input)) --end;

  const auto fetch = [&](i32 turn) {
    return unrolled<Y::LINES>([&](int line) {
      const Offset row = Offset(first_row) + (Offset(turn) * Y::STRIDE + line) * strips.dilation;
      const Offset width = row < y.input & turn < end ? x.input : 0;
      const auto* const start = corner + Offset(row * in.strides[1]);
      return unrolled<X::PACKS>([&](int pack) {
        if (!X::uses(pack)) return Word<X::PACK * sizeof(Element)>{};
        const bool is_inside = Offset(first_column + pack * X::PACK) < width;
        return load_if<X::PACK * sizeof(Element), !PLANES>(is_inside,
                                                           start + pack * X::PACK * step);
      });
    });
  };
  auto* const results = out.address({left, top, channel, at[3]});
  const auto close = [&](i32 row, const Row& totals) {
    const Offset width = u32(row) < u32(height) ? x.output - left : 0;
    auto* const start = results + Offset(row * woven * out.strides[1]);
#pragma unroll
    for (int j = 0; j < X::WIDTH; j += OUT_PACK) {
      const auto pack = unrolled<OUT_PACK>([&](int e) { return convert<Element>(totals[j + e]); });
      store_if<!PLANES>(j < width, start + j * (OUT_STEP ? OUT_STEP : i64(out.strides[0])),
                        bit_cast<Word<sizeof(pack)>>(pack));
    }
  };

  decltype(fetch(turn)) held;
  if constexpr (PLANES == 0) held = fetch(turn);
  T shift = {};
  if constexpr (is_given<Bias>) shift = convert<T>(bias.read({channel}));
  const auto filter = read_filter<T, X::TAPS, X::TAPS * Y::TAPS, FLIPPED>(weight, channel);
  if constexpr (PLANES > 0) {
    await_staged();
    held = fetch(turn);
  }
  // `open[i]` is the row that began i turns ago. A row's first term of each turn moves it on.
  auto open =
      unrolled<Y::OPEN>([&](int) { return unrolled<X::WIDTH>([&](int) { return shift; }); });
#pragma unroll 1
  for (; turn < end; ++turn) {
    const auto lines = unrolled<Y::LINES>([&](int line) {
      return unrolled<X::PACKS * X::PACK>([&](int i) {
        const auto pack = bit_cast<Array<Element, X::PACK>>(held[line][i / X::PACK]);
        return convert<T>(in.resolve(pack[i % X::PACK]));
      });
    });
    held = fetch(turn + 1);
#pragma unroll
    for (int age = Y::OPEN - 1; age >= 0; --age) {
      Row totals = unrolled<X::WIDTH>([&](int j) { return age ? open[age - 1][j] : shift; });
#pragma unroll
      for (int n = 0; n < Y::LINES * X::TAPS; ++n) {
        const int line = n / X::TAPS, tap_x = n % X::TAPS, tap_y = age * Y::STRIDE + line;
        if (tap_y >= Y::TAPS) continue;
#pragma unroll
        for (int i = 0; i < X::WIDTH; ++i) {
          const int j =
              n % 2 ? X::WIDTH - 1 - i : i;  // To and fro, which saves reads of registers.
          totals[j] = totals[j] + lines[line][X::place(j, tap_x)] * filter[tap_y * X::TAPS + tap_x];
        }
      }
      if (age == Y::OPEN - 1) close(turn - age, totals);
      open[age] = totals;
    }
  }
#pragma unroll
  for (int age = Y::OPEN - 2; age >= 0; --age) close(turn - 1 - age, open[age]);
  if constexpr (PLANES > 0) {
    __syncthreads();
    outputs.each([](auto* shared, auto* global) { *global = *shared; });
  }
}
