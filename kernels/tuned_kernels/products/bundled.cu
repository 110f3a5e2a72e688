// A convolution in small groups, or its input's gradient, on the tensor cores of sm_80 and later.
//
// A warp keeps a bundle of WIDTH neighbouring filters in its registers, as a dense matrix over the
// UNITS words of channels that any of them reads, with zeros between the groups. Such a zero turns
// another group's infinity or NaN into NaN, so a result that is NaN is totalled again term by term.
#include "bundles.cuh"

// The results from x and y on, a stride of the gradient apart, which have the same `count` taps.
// Each of those has its place in the patch, and its offset in a filter.
template <int TAPS>
struct Phase {
  u32 x, y, count;
  Array<u32, TAPS> places, offsets;
};

// Tensors have the dimensions x, y, channel and image, and `weight` offset, channel, filter and
// group. `blocks` has phase, filters, and the walkers that take turns at the tiles. If PACKED, a
// lane's results in one pixel are one aligned access.
template <int TAPS, int PHASES, int UNITS, int WIDTH, Reading READING, bool PACKED, int BLOCKS,
          typename In, typename Weight, typename Bias, typename Out>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    convolve_bundles(In in, Weight weight, Bias bias, Out out, Groups groups, Tiles tiles,
                     Shape<u32, 3> blocks, Array<Phase<TAPS>, PHASES> phases) {
  using Element = typename In::Element;
  constexpr int N = 16 / sizeof(Element), PAIR = N / 4, TERMS = TAPS * UNITS, OWN = WIDTH / 4;
  const auto block = blocks.unravel(blockIdx.x);
  const Phase<TAPS>& phase = phases[PHASES > 1 ? block[0] : 0];
  const u32 bundle = (block[1] * WARPS + warp_id()) * WIDTH, own = bundle + lane_id() % 4 * OWN;
  const u32 first_of_block = groups.first_channel(block[1] * WARPS * WIDTH) / N * N;
  const u32 first_of_bundle = groups.first_channel(bundle) / N * N;
  const u32 results = tiles.results.lines.value;
  u32* const in_patch = dynamic_shared<u32>();
  u32* const in_out = in_patch + results;
  char* const patch = reinterpret_cast<char*>(in_out + results);

  const auto fetch = [&](u32 number) {
    const Pixel tile = tiles.counts.unravel(number);
    tiles.patch.stage_in<READING>(patch, in, tile, first_of_block);
    Pixel corner = tiles.results.corner(tile);
    corner[0] += phase.x, corner[1] += phase.y;
    for (u32 result = threadIdx.x; result < results; result += THREADS) {
      in_out[result] = tiles.results.offset(out, corner, result);
      in_patch[result] = in_out[result] == OUTSIDE ? 0 : tiles.place_in_patch(result);
    }
  };
  fetch(block[2]);

  // The columns are in the order that gives a lane the totals of OWN neighbouring filters.
  const auto factors = unrolled<WIDTH / 8>([&](int j) {
    const u32 filter = bundle + lane_id() / 8 * OWN + 2 * j + lane_id() / 4 % 2;
    const u32 group = groups.filters.divide(filter);
    const u32 first = first_of_bundle + lane_id() % 4 * PAIR - group * groups.depth;
    const u32 depth = filter < groups.all_filters ? groups.depth : 0;
    return unrolled<TERMS + TERMS % 2>([&](int term) {
      const u32 tap = term / UNITS;
      if (tap >= TAPS) return 0u;
      return bit_cast<u32>(unrolled<PAIR>([&](int e) {
        const u32 channel = first + term % UNITS * N + e;
        const auto* const from =
            weight.address({0, channel, filter - group * groups.filters.value, group});
        const bool is_there = channel < depth & (PHASES == 1 && TAPS > 1 || tap < phase.count);
        return for_tensor_cores(
            bit_cast<Element>(load_if<sizeof(Element)>(is_there, from + phase.offsets[tap])));
      }));
    });
  });
  const auto shift_of = [&](u32 filter) {
    if constexpr (is_given<Bias>) {
      return convert<float>(bias.read({filter < groups.all_filters ? filter : 0}));
    } else {
      return 0.f;
    }
  };
  const auto shifts = unrolled<OWN>([&](int e) { return shift_of(own + e); });

  const auto total_exactly = [&](u32 result, u32 filter) {
    const u32 group = groups.filters.divide(filter), within = filter - group * groups.filters.value;
    float total = shift_of(filter);
#pragma unroll 1
    for (u32 tap = 0; tap < phase.count; ++tap) {
      const Element* const line =
          reinterpret_cast<Element*>(patch + in_patch[result] + phase.places[tap]) +
          (group * groups.depth - first_of_block);
#pragma unroll 1
      for (u32 channel = 0; channel < groups.depth; ++channel) {
        const Element factor = weight.read({phase.offsets[tap], channel, within, group});
        total += convert<float>(for_tensor_cores(factor)) * convert<float>(line[channel]);
      }
    }
    return total;
  };

  const char* const channels = patch + (first_of_bundle - first_of_block) * sizeof(Element);
  for (u32 number = block[2];;) {
    await_staged();
#pragma unroll 1
    for (u32 top = 0; top < results && bundle < groups.all_filters; top += 16) {
      const char* const line = channels + in_patch[top + lane_id() % 16];
      auto totals = unrolled<WIDTH / 8>(
          [&](int j) { return unrolled<4>([&](int n) { return shifts[2 * j + n % 2]; }); });
#pragma unroll
      for (int term = 0; term < TERMS; term += 2) {
        const u32 place = place_of_term<UNITS, 16>(phase.places, term);
        const u32 to_next = place_of_term<UNITS, 16>(phase.places, term + 1) - place;
        const Quarters rows = load_quarters<false>(line + (place + lane_id() / 16 * to_next));
#pragma unroll
        for (int j = 0; j < WIDTH / 8; ++j)
          multiply_add<Element>(totals[j], rows, factors[j][term], factors[j][term + 1]);
      }

      float all = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 offset = in_out[top + 8 * i + lane_id() / 4];
        const u32 end = offset == OUTSIDE ? 0 : groups.all_filters;
        const auto rounded = unrolled<OWN>([&](int e) {
          all += totals[e / 2][2 * i + e % 2];
          return convert<Element>(totals[e / 2][2 * i + e % 2]);
        });
        const auto runs =
            bit_cast<Array<Word<(PACKED ? OWN : 1) * sizeof(Element)>, PACKED ? 1 : OWN>>(rounded);
#pragma unroll
        for (int e = 0; e < (PACKED ? 1 : OWN); ++e)
          store_if(own + e < end, out.data + (offset + (own + e) * out.strides[2]), runs[e]);
      }
      if (all == all) continue;
#pragma unroll 1
      for (u32 n = 0; n < 2 * OWN; ++n) {
        const u32 result = top + n % 2 * 8 + lane_id() / 4, filter = own + n / 2;
        if (in_out[result] == OUTSIDE || filter >= groups.all_filters) continue;
        const Element exact = convert<Element>(total_exactly(result, filter));
        store_if(true, out.data + (in_out[result] + filter * out.strides[2]),
                 bit_cast<Word<sizeof(Element)>>(exact));
      }
    }
    number += blocks.sizes[2].value;
    if (number >= tiles.counts.count) return;
    __syncthreads();
    fetch(number);
  }
}
