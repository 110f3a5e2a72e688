// The gradient of a depthwise convolution's filters.
//
// A thread keeps a total for each tap of one channel. It takes a strip of WIDTH gradients at a
// time, and reads each line under the strip once for all the taps of that line. A block has one
// channel, or in a channels-last image a warp's worth, and `splits` blocks share their pixels.
#include "collectives.cuh"
#include "sinks.cuh"

constexpr int THREADS = 128, WARPS = THREADS / WARP;

template <typename Offset>
struct Geometry {
  Offset columns, results, left;  // Of the image, of the gradient, and the padding before.
  Offset rows, stride, dilation, top;
};

// The element that is `column` after `start`, or zero. With no branch, many loads are in flight.
template <typename T, typename Source, typename Element>
INLINE T read_if(bool is_wanted, const Source& source, const Element* start, int column) {
  const auto bits = load_if<sizeof(Element)>(is_wanted, start + u64(column) * source.strides[0]);
  return convert<T>(source.resolve(bit_cast<Element>(bits)));
}

// Tensors have the dimensions x, y, channel and image, and `strips` x / WIDTH, y and image.
template <typename T, int TAPS_X, int TAPS_Y, int STRIDE, int DILATION, int WIDTH, int CHANNELS,
          typename Sizes, typename Grad, typename Image, typename Sink,
          typename Offset = typename Sizes::Offset>
__global__ void __launch_bounds__(THREADS)
    total_depthwise(Sizes sizes, Grad grad, Image image, Sink sink, Shape<Offset, 4> strips,
                    Geometry<Offset> geometry, u32 splits) {
  constexpr int TAPS = TAPS_X * TAPS_Y, LINE = (WIDTH - 1) * STRIDE + (TAPS_X - 1) * DILATION + 1;
  constexpr int WORKERS = THREADS / CHANNELS;
  ready_merge(sink);
  const u32 split = blockIdx.x % splits;
  const Offset first = Offset(blockIdx.x / splits) * CHANNELS;
  const Offset channel = first + threadIdx.x % CHANNELS;
  const Offset count = channel < sizes.batch ? strips.count : 0;

  auto totals = unrolled<TAPS>([](int) { return T{}; });
#pragma unroll 1
  for (Offset strip = Offset(split) * WORKERS + threadIdx.x / CHANNELS; strip < count;
       strip += Offset(splits) * WORKERS) {
    const auto at = strips.unravel(strip);
    const Offset left = at[0] * WIDTH, width = geometry.results - left;
    const auto* const of_strip = grad.address({left, at[1], channel, at[2]});
    const auto grads =
        unrolled<WIDTH>([&](int j) { return read_if<T>(j < width, grad, of_strip, j); });
    const i64 first_column = i64(left) * STRIDE - geometry.left;
    const auto* const corner =
        image.address({0, 0, channel, at[2]}) + first_column * i64(image.strides[0]);
#pragma unroll
    for (int tap_y = 0; tap_y < TAPS_Y; ++tap_y) {
      // A coordinate in the padding before the image wraps around, and so lies beyond its end.
      const Offset row = at[1] * geometry.stride + tap_y * geometry.dilation - geometry.top;
      const Offset columns = row < geometry.rows ? geometry.columns : 0;
      const auto* const start = corner + Offset(row * image.strides[1]);
      const auto line = unrolled<LINE>(
          [&](int i) { return read_if<T>(Offset(first_column + i) < columns, image, start, i); });
#pragma unroll
      for (int n = 0; n < WIDTH * TAPS_X; ++n) {
        const int j = n / TAPS_X, tap_x = n % TAPS_X;
        T& total = totals[tap_y * TAPS_X + tap_x];
        // Beyond the strip, a zero would turn an infinity in the image into NaN.
        total = j < width ? total + grads[j] * line[j * STRIDE + tap_x * DILATION] : total;
      }
    }
  }

  __shared__ T of_warps[WARPS][TAPS * CHANNELS];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const T total = warp_reduce<Sum, WARP / CHANNELS>(totals[tap]);
    if (lane_id() < CHANNELS) of_warps[warp_id()][tap * CHANNELS + lane_id()] = total;
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < TAPS * CHANNELS; i += THREADS) {
    Array<T, 1> total = {{of_warps[0][i]}};
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) total[0] = total[0] + of_warps[warp][i];
    if (channel < sizes.batch) {
      sink.store(sizes, Job<Offset>{channel, split}, Offset(0), Offset(i / CHANNELS), total);
    }
  }
}
