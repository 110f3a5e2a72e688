// What comes before the convolutions that give an input's gradient. See `turned.py`.
#include "dependent_launch.cuh"
#include "layout.cuh"
#include "packs.cuh"

constexpr u32 SIDE = 32, THREADS = 256;

// Along x or y, taps that are a `period` apart serve one phase.
struct Taps {
  u32 count, period;

  INLINE u32 in_phase(u32 tap) const { return (count - 1 - tap % period) / period + 1; }
  INLINE u32 reversed(u32 tap) const { return (count - 1 - tap) / period; }
};

// Writes each phase's filters as a dense tensor, `phase_step` elements after the last, with their
// taps reversed and a group's channels and filters exchanged. `weight` has the dimensions x, y,
// channel and filter, and `tiles` filters, channels, x, y and group.
template <bool CHANNELS_LAST, typename Weight>
__global__ void __launch_bounds__(THREADS)
    turn_filters(Weight weight, typename Weight::Element* turned, Shape<u32, 8> tiles, Taps x,
                 Taps y, u32 depth, u32 filters, u32 phase_step) {
  __shared__ typename Weight::Element square[SIDE][SIDE + 1];
  take_turn();
  const auto at = tiles.unravel(blockIdx.x);
  const u32 lane = threadIdx.x % SIDE;
#pragma unroll
  for (u32 first = 0; first < SIDE; first += THREADS / SIDE) {
    const u32 line = first + threadIdx.x / SIDE, filter = at[0] * SIDE + line,
              channel = at[1] * SIDE + lane;
    if (filter < filters && channel < depth)
      square[line][lane] = weight.read({at[2], at[3], channel, at[4] * filters + filter});
  }
  __syncthreads();
  const u32 taps = x.in_phase(at[2]) * y.in_phase(at[3]);
  const u32 tap = y.reversed(at[3]) * x.in_phase(at[2]) + x.reversed(at[2]);
  turned += (at[3] % y.period * x.period + at[2] % x.period) * phase_step;
#pragma unroll
  for (u32 first = 0; first < SIDE; first += THREADS / SIDE) {
    const u32 line = first + threadIdx.x / SIDE, filter = at[0] * SIDE + lane,
              channel = at[1] * SIDE + line;
    const u32 within = CHANNELS_LAST ? tap * filters + filter : filter * taps + tap;
    if (filter < filters && channel < depth)
      turned[(at[4] * depth + channel) * taps * filters + within] = square[lane][line];
  }
}

template <int BYTES>
__global__ void __launch_bounds__(THREADS) clear_words(Word<BYTES>* words, u64 count) {
  const u64 number = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (number < count) words[number] = {};
}
