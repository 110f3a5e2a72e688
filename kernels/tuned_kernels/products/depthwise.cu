// A convolution in which each output channel reads one input channel.
//
// There is nothing for a tile to share, so a thread keeps its channel's filter and a small window
// of results in registers, and reads each element under that window once. Neighbouring threads take
// neighbours in the output, so both memory formats coalesce.
#include "guarded_load.cuh"
#include "rows.cuh"

// The filter along one dimension, and the `RESULTS` of a thread there.
template <int TAPS_, int STRIDE_, int DILATION, int RESULTS_>
struct Sweep {
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_, RESULTS = RESULTS_;
  static constexpr int SPAN = (RESULTS - 1) * STRIDE + (TAPS - 1) * DILATION + 1;

  // The tap by which element `place` of the span meets `result`, or -1.
  static constexpr int tap(int place, int result) {
    const int distance = place - result * STRIDE;
    return distance >= 0 && distance % DILATION == 0 && distance / DILATION < TAPS
               ? distance / DILATION
               : -1;
  }

  static constexpr bool uses(int place) {
    bool is_used = STRIDE <= TAPS && DILATION == 1;
    for (int result = 0; result < RESULTS && !is_used; ++result) is_used = tap(place, result) >= 0;
    return is_used;
  }
};

template <typename Offset>
struct Extent {
  Offset input, output, padding;
};

// Tensors have the dimensions x, y, channel and image, and `weight` x, y and channel. `windows` has
// them in the output's order. Where strides are known to be dense, addresses cost nothing.
template <typename T, bool CHANNELS_LAST, bool DENSE_LINES, bool DENSE_FILTER, typename X,
          typename Y, typename In, typename Weight, typename Bias, typename Out, typename Offset>
__global__ void __launch_bounds__(128)
    convolve_depthwise(In in, Weight weight, Bias bias, Out out, Shape<Offset, 4> windows,
                       Extent<Offset> x, Extent<Offset> y, Divisor<Offset> multiplier) {
  const Offset number = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  if (number >= windows.count) return;
  const auto at = windows.unravel(number);
  const Offset left = at[CHANNELS_LAST] * X::RESULTS, top = at[CHANNELS_LAST + 1] * Y::RESULTS;
  const Offset channel = at[CHANNELS_LAST ? 0 : 2], source = multiplier.divide(channel);

  const auto* taps = weight.address({0, 0, channel, 0});
  const auto filter = unrolled<Y::TAPS * X::TAPS>([&](int i) {
    const Offset strided = i % X::TAPS * weight.strides[0] + i / X::TAPS * weight.strides[1];
    return convert<T>(weight.resolve(DENSE_FILTER ? taps[i] : taps[strided]));
  });
  const i64 step = DENSE_LINES ? 1 : in.strides[0], pitch = in.strides[1];
  const i64 first_column = i64(left) * X::STRIDE - x.padding,
            first_row = i64(top) * Y::STRIDE - y.padding;
  const auto* corner =
      in.address({0, 0, source, at[3]}) + (first_row * pitch + first_column * step);
  T totals[Y::RESULTS][X::RESULTS] = {};
#pragma unroll
  for (int down = 0; down < Y::SPAN; ++down) {
    const auto line = unrolled<X::SPAN>([&](int across) {
      using Element = typename In::Element;
      if (!X::uses(across) || !Y::uses(down)) return T{};
      const bool is_inside =
          Offset(first_row + down) < y.input & Offset(first_column + across) < x.input;
      const auto bits = load_if<sizeof(Element)>(is_inside, corner + down * pitch + across * step);
      return convert<T>(in.resolve(bit_cast<Element>(bits)));
    });
#pragma unroll
    for (int i = 0; i < Y::RESULTS; ++i) {
      const int tap_y = Y::tap(down, i);
      if (tap_y < 0) continue;
#pragma unroll
      for (int across = 0; across < X::SPAN; ++across) {
#pragma unroll
        for (int j = 0; j < X::RESULTS; ++j) {
          const int tap_x = X::tap(across, j);
          if (tap_x >= 0)
            totals[i][j] = totals[i][j] + line[across] * filter[tap_y * X::TAPS + tap_x];
        }
      }
    }
  }

  T shift = {};
  if constexpr (is_given<Bias>) shift = convert<T>(bias.read({channel}));
#pragma unroll
  for (int n = 0; n < Y::RESULTS * X::RESULTS; ++n) {
    const int i = n / X::RESULTS, j = n % X::RESULTS;
    if (top + i >= y.output || left + j >= x.output) continue;
    *out.address({left + j, top + i, channel, at[3]}) =
        convert<typename Out::Element>(totals[i][j] + shift);
  }
}
