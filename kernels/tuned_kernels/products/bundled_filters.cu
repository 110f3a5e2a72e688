// The gradient of the filters of a convolution in small groups, on the tensor cores.
//
// A warp totals a bundle of WIDTH neighbouring filters against the UNITS eights of channels that
// any of them reads. At the end it drops the totals that join one group to another.
#include "bundles.cuh"
#include "sinks.cuh"

// Zeros that stand for the image under a result beyond the edge, as it might hold an infinity.
constexpr u32 ZERO_BYTES = 32;

// Tensors have the dimensions x, y, channel and image. `blocks` has 1, filters, and the splits that
// take turns at the tiles. `steps` are those in the result's columns, for a tap and for a channel.
template <int TAPS, int UNITS, int WIDTH, Reading OF_GRAD, Reading OF_IMAGE, int BLOCKS,
          typename Sizes, typename Grad, typename Image, typename Sink>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    total_bundles(Sizes sizes, Grad grad, Image image, Sink sink, Groups groups, Tiles tiles,
                  Shape<u32, 3> blocks, Array<u32, TAPS> places, Array<u32, 2> steps) {
  using Element = typename Image::Element;
  constexpr int TERMS = TAPS * UNITS, STEPS = (TERMS + 1) / 2, UNIT_BYTES = 8 * sizeof(Element);
  ready_merge(sink);
  const auto block = blocks.unravel(blockIdx.x);
  const u32 first_filter = block[1] * WARPS * WIDTH, bundle = first_filter + warp_id() * WIDTH;
  const u32 first_of_block = groups.first_channel(first_filter) / 8 * 8;
  const u32 first_of_bundle = groups.first_channel(bundle) / 8 * 8;
  const u32 results = tiles.results.lines.value, pitch = tiles.results.pitch;
  char* const zeros = dynamic_shared<char>();
  u32* const in_patch = reinterpret_cast<u32*>(zeros + ZERO_BYTES);
  char* const grads = reinterpret_cast<char*>(in_patch + results);
  char* const patch = grads + results * pitch;
  if (threadIdx.x < ZERO_BYTES) zeros[threadIdx.x] = 0;

  const char* const own_grads = grads + warp_id() * WIDTH * sizeof(Element);
  const u32 to_channels = patch - zeros + (first_of_bundle - first_of_block) * sizeof(Element);
  const auto terms_of = [&](u32 result) {
    const u32 place = in_patch[result], is_inside = place != OUTSIDE;
    const char* const line = zeros + is_inside * (to_channels + place);
    return [=](u32 place) { return line + is_inside * place; };
  };
  const auto place_of = [&](int term) { return place_of_term<UNITS, UNIT_BYTES>(places, term); };

  Array<float, 4> totals[STEPS][WIDTH / 8] = {};
  for (u32 number = block[2]; number < tiles.counts.count; number += blocks.sizes[2].value) {
    const Pixel tile = tiles.counts.unravel(number), corner = tiles.results.corner(tile);
    __syncthreads();
    tiles.patch.stage_in<OF_IMAGE>(patch, image, tile, first_of_block);
    tiles.results.stage_in<OF_GRAD>(grads, grad, tile, first_filter);
    for (u32 result = threadIdx.x; result < results; result += THREADS) {
      const bool is_inside = tiles.results.offset(grad, corner, result) != OUTSIDE;
      in_patch[result] = is_inside ? tiles.place_in_patch(result) : OUTSIDE;
    }
    await_staged();

#pragma unroll 1
    for (u32 top = 0; top < results && bundle < groups.all_filters; top += 32 / sizeof(Element)) {
      if constexpr (sizeof(Element) == 2) {
        const u32 lane = lane_id();
        const Quarters columns = load_quarters<true>(own_grads + (top + lane % 16) * pitch +
                                                     lane / 16 * (2 * WIDTH - 16));
        const auto at = terms_of(top + lane / 16 * 8 + lane % 8);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          const u32 place = place_of(2 * step), to_next = place_of(2 * step + 1) - place;
          const Quarters rows = load_quarters<true>(at(place + lane / 8 % 2 * to_next));
#pragma unroll
          for (int j = 0; j < WIDTH / 8; ++j)
            multiply_add<Element>(totals[step][j], rows, columns[2 * j], columns[2 * j + 1]);
        }
      } else {
        // Floats cannot be transposed on their way. Taking results in pairs spreads the banks.
        const u32 result = top + lane_id() % 4 * 2;
        const auto read = [](const char* line) {
          return reinterpret_cast<const u32*>(line)[lane_id() / 4];
        };
        const auto columns = unrolled<WIDTH / 4>(
            [&](int n) { return read(own_grads + (result + n % 2) * pitch + n / 2 * UNIT_BYTES); });
        const auto even = terms_of(result), odd = terms_of(result + 1);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          const Quarters rows = unrolled<4>(
              [&](int n) { return read((n < 2 ? even : odd)(place_of(2 * step + n % 2))); });
#pragma unroll
          for (int j = 0; j < WIDTH / 8; ++j)
            multiply_add<Element>(totals[step][j], rows, columns[2 * j], columns[2 * j + 1]);
        }
      }
    }
  }

#pragma unroll
  for (int n = 0; n < WIDTH / 4 * UNITS; ++n) {
    const int e = n % 2, j = n / 2 % (WIDTH / 8), unit = n / (WIDTH / 4);
    const u32 filter = bundle + 8 * j + lane_id() % 4 * 2 + e,
              group = groups.filters.divide(filter);
    const u32 channel = first_of_bundle + 8 * unit + lane_id() / 4 - group * groups.depth;
    if (filter >= groups.all_filters || channel >= groups.depth) continue;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int term = tap * UNITS + unit;
      sink.store(sizes, Job<u32>{group, block[2]}, filter - group * groups.filters.value,
                 tap * steps[0] + channel * steps[1],
                 Array<float, 1>{{totals[term / 2][j][term % 2 * 2 + e]}});
    }
  }
}
