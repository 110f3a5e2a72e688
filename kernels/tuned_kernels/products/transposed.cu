// The gradient of a convolution's image. A thread totals one element, over the taps that land on it
// at a multiple of the stride, and over the filters of its group.
#include "layout.cuh"

template <typename Offset>
struct Sweep {
  Divisor<Offset> stride;
  Offset outputs, taps, dilation, padding;

  // Calls `use(tap, output)` for each result that read `input`.
  template <typename Use>
  INLINE void each(Offset input, Use use) const {
#pragma unroll 1
    for (Offset tap = 0; tap < taps && tap * dilation <= input + padding; ++tap) {
      const Offset start = input + padding - tap * dilation, output = stride.divide(start);
      if (output * stride.value == start && output < outputs) use(tap, output);
    }
  }
};

// Tensors have the dimensions x, y, channel and image, and `weight` x, y, channel and filter.
// `elements` has them in the output's order. A group has `depth` channels and so many `filters`.
template <typename T, bool CHANNELS_LAST, typename Grad, typename Weight, typename Out,
          typename Offset>
__global__ void __launch_bounds__(256)
    convolve_transposed(Grad grad, Weight weight, Out out, Shape<Offset, 4> elements,
                        Sweep<Offset> x, Sweep<Offset> y, Divisor<Offset> depth, Offset filters) {
  const Offset number = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  if (number >= elements.count) return;
  const auto at = elements.unravel(number);
  const Offset channel = at[CHANNELS_LAST ? 0 : 2], column = at[CHANNELS_LAST];
  const Offset row = at[CHANNELS_LAST + 1], group = depth.divide(channel);
  const Offset within = channel - group * depth.value;

  T total = {};
  y.each(row, [&](Offset tap_y, Offset down) {
    x.each(column, [&](Offset tap_x, Offset across) {
#pragma unroll 4
      for (Offset filter = group * filters; filter < (group + 1) * filters; ++filter) {
        const T factor = convert<T>(weight.read({tap_x, tap_y, within, filter}));
        total = total + factor * convert<T>(grad.read({across, down, filter, at[3]}));
      }
    });
  });
  *out.address({column, row, channel, at[3]}) = convert<typename Out::Element>(total);
}
