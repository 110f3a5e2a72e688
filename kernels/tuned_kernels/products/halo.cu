// A convolution on Hopper's tensor cores, which reads an image of any layout once for many taps.
//
// The padded images are one long line of positions (see `raster.py`), so a tap is a shift along it.
// A tile is a stretch of that line, by COLUMNS filters. Seven warps gather the stretch and its halo
// into shared memory, as planes of 16 bytes of channels for each position. wgmma can start reading
// such a plane anywhere, so the taps of a band differ only in an address. One thread streams the
// filters, which `repack_filters` has laid out in that form too, and two warpgroups multiply.
#include "dependent_launch.cuh"
#include "guarded_load.cuh"
#include "hopper.cuh"
#include "rows.cuh"
#include "shared.cuh"

constexpr u32 GATHERING_WARPS = 7, MULTIPLYING_WARPS = 8;

// The first tap of a band has the band's length in `span`, and the others have zero. `x` and `y`
// are where the band's first position lies in the image, and wrap round if negative.
struct Tap {
  u32 x, y, shift, span;
};

template <int MOST_TAPS>
struct Raster {
  Divisor<u32> pitch, rows;
  Array<u32, 2> stride, input, output;
  u32 images, channels, filters;  // The last two are those of one group.
  u32 tap_count;
  Tap taps[MOST_TAPS];

  // x, y and the image.
  INLINE Array<u32, 3> place(u32 position) const {
    const u32 line = pitch.divide(position), image = rows.divide(line);
    return {{position - line * pitch.value, line - image * rows.value, image}};
  }
};

// How shared memory is divided. A halo has a plane for each word of the depth.
struct Rooms {
  u32 halos, plane_bytes, slices;
};

// What the tensor cores are given for these elements. They would cut a float short.
template <typename Source, typename Element, int N>
INLINE Word<16> prepared(const Array<Element, N>& stored) {
  return bit_cast<Word<16>>(unrolled<N>([&](int i) {
    Element element = Source::resolve(stored[i]);
    if constexpr (same_type<Element, float>) element = rounded_to_tf32(element);
    return element;
  }));
}

// `words` has the dimensions tap, word, column, chunk of the depth, tile of filters and group.
template <int MOST_TAPS, typename Weight>
__global__ void __launch_bounds__(256)
    repack_filters(Weight weight, Word<16>* packed, Shape<u32, 8> words, u32 channels, u32 filters,
                   const __grid_constant__ Array<u32, MOST_TAPS> tap_offsets) {
  using Element = typename Weight::Element;
  constexpr int N = 16 / sizeof(Element);
  const u32 number = blockIdx.x * blockDim.x + threadIdx.x;
  take_turn();
  if (number >= words.count) return;
  const auto at = words.unravel(number);
  const auto size = [&](int dim) { return words.sizes[dim].value; };
  const u32 channel = (at[3] * size(1) + at[1]) * N, filter = at[4] * size(2) + at[2];
  const auto stored = unrolled<N>([&](int i) {
    const auto* from = weight.address({channel + i, at[5] * filters + filter}) + tap_offsets[at[0]];
    const bool is_there = channel + i < channels & filter < filters;
    return bit_cast<Element>(load_if<sizeof(Element)>(is_there, from));
  });
  const u32 slice = ((at[5] * size(4) + at[4]) * size(3) + at[3]) * size(0) + at[0];
  packed[(slice * size(1) + at[1]) * size(2) + at[2]] = prepared<Weight>(stored);
}

// Whether words of the image can go to the tensor cores as they are.
template <typename In>
constexpr bool is_ready =
    same_type<In, Tensor<typename In::Element, u32, 4>> && sizeof(typename In::Element) == 2;

// Fills a halo from `first` on, with WORDS words of channels of which `channels` exist. Lanes run
// along the channels if those are PACKED, and else along the positions. Each then arrives at
// `full`.
template <int WORDS, bool PACKED, typename In, typename Raster>
INLINE void gather(u32 halo, u32 plane_bytes, const In& in, const Raster& raster, const Tap& band,
                   u32 first, u32 channel, u32 channels, Barrier full) {
  using Element = typename In::Element;
  constexpr int N = 16 / sizeof(Element);
  const auto find = [&](u32 position, u32 word, u32& available) {
    const auto at = raster.place(first + position);
    const u32 x = at[0] * raster.stride[0] + band.x, y = at[1] * raster.stride[1] + band.y;
    const bool is_inside = x < raster.input[0] & y < raster.input[1] & at[2] < raster.images &
                           position < band.span & word * N < channels;
    available = is_inside ? channels - word * N : 0;
    return in.address({x, y, channel + word * N, at[2]});
  };
  const auto put = [&](u32 position, u32 word, const Array<Element, N>& stored) {
    if (position < band.span)
      store_shared(halo + word * plane_bytes + position * 16, prepared<In>(stored));
  };

  u32 available;
  constexpr int STEP = GATHERING_WARPS * WARP / WORDS;
  if constexpr (PACKED && is_ready<In>) {
    const u32 word = threadIdx.x % WORDS;
#pragma unroll 4
    for (u32 position = threadIdx.x / WORDS; position < band.span; position += STEP) {
      const auto* from = find(position, word, available);
      copy_or_zero(available, halo + word * plane_bytes + position * 16,
                   available ? from : in.data);
    }
    return full.arrive_after_copies();
  } else if constexpr (PACKED) {
    constexpr int IN_FLIGHT = 10;
    const u32 word = threadIdx.x % WORDS;
    for (u32 start = threadIdx.x / WORDS; start < band.span; start += IN_FLIGHT * STEP) {
      const auto held = unrolled<IN_FLIGHT>([&](int i) {
        const auto* from = find(start + i * STEP, word, available);
        return load_if<16>(available, from);
      });
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        put(start + i * STEP, word, bit_cast<Array<Element, N>>(held[i]));
    }
  } else {
    constexpr int RUN = WORDS * N < 32 ? WORDS : 32 / N, RUNS = WORDS / RUN;
    for (u32 job = warp_id(); job / RUNS * WARP < band.span; job += GATHERING_WARPS) {
      const u32 position = job / RUNS * WARP + lane_id(), word = job % RUNS * RUN;
      const auto* from = find(position, word, available);
      const auto held = unrolled<RUN * N>([&](u32 i) {
        return load_if<sizeof(Element)>(i < available, from + u64(i) * in.strides[2]);
      });
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        put(position, word + i,
            unrolled<N>([&](int e) { return bit_cast<Element>(held[i * N + e]); }));
      }
    }
  }
  full.arrive();
}

template <int SLABS, int HALF_COLUMNS, typename Bias>
INLINE void start_from_bias(Array<Array<float, HALF_COLUMNS>, SLABS>& totals, const Bias& bias,
                            u32 filter, u32 filters) {
  using Element = typename Bias::Element;
  const u32 own = lane_id() % 4 * 2, wanted = own < filters ? filters - own : 0;
  const Element* const from = bias.address({filter + own});
#pragma unroll
  for (int n = 0; n < HALF_COLUMNS / 2; ++n) {
    const u32 column = n / 2 * 8 + n % 2;
    const auto bits = load_if<sizeof(Element)>(column < wanted, from + column * bias.strides[0]);
#pragma unroll
    for (int row = 0; row < 2 * SLABS; ++row)
      totals[row / 2][n / 2 * 4 + row % 2 * 2 + n % 2] =
          convert<float>(bias.resolve(bit_cast<Element>(bits)));
  }
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) pin(totals[slab]);
}

// Stores a warp's 16 × SLABS positions from `first` on. Lanes trade pairs until each has 8 filters
// of one position: with its neighbours' filters next to them if PACKED, and else their positions.
template <bool PACKED, int SLABS, int HALF_COLUMNS, typename Raster, typename Out>
INLINE void store_totals(const Array<Array<float, HALF_COLUMNS>, SLABS>& totals,
                         const Raster& raster, const Out& out, u32 first, u32 filter, u32 filters) {
  using Element = typename Out::Element;
  constexpr int DOWN = PACKED ? 1 : SLABS == 1 ? 2 : 4, ACROSS = 4 / DOWN, N = 16 / sizeof(Element);
  const u32 quarter = lane_id() % 4;
#pragma unroll
  for (int eighth = 0; eighth < 2 * SLABS; eighth += DOWN) {
    const auto at = raster.place(first + (eighth + quarter % DOWN) * 8 + lane_id() / 4);
    const bool is_inside =
        at[0] < raster.output[0] & at[1] < raster.output[1] & at[2] < raster.images;
    const u32 own = quarter / DOWN * 8, wanted = is_inside && own < filters ? filters - own : 0;
    Element* const to = out.address({at[0], at[1], filter + own, at[2]});
#pragma unroll
    for (int j = 0; j < HALF_COLUMNS / 4; j += ACROSS) {
      const auto pairs = transposed_in_fours(unrolled<4>([&](int n) {
        const int row = eighth + n % DOWN, column = j + n / DOWN;
        const auto pair = pair_at(totals[row % SLABS], row / SLABS, column);
        const auto rounded = unrolled<2>([&](int e) { return convert<Element>(pair[e]); });
        return bit_cast<Word<sizeof(rounded)>>(rounded);
      }));
      if constexpr (PACKED) {
        const auto words = bit_cast<Array<Word<16>, 8 / N>>(pairs);
#pragma unroll
        for (int i = 0; i < 8 / N; ++i) {
          store_if(8 * j + i * N < wanted, to + 8 * j + i * N, words[i]);
        }
      } else {
        const auto results = bit_cast<Array<Word<sizeof(Element)>, 8>>(pairs);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          store_if(8 * j + i < wanted, to + u64(8 * j + i) * out.strides[2], results[i]);
        }
      }
    }
  }
}

// Tensors have the dimensions x, y, channel and image, and `tiles` filters, positions and group.
// A warpgroup's SLABS take turns by eights of positions, so that a warp's are consecutive. The
// launch depends on `repack_filters`, which itself starts after all earlier work. So only the
// thread that reads the filters waits.
template <typename Mma, int SLABS, int WORDS, bool PACKED_IN, bool PACKED_OUT, typename Raster,
          typename In, typename Bias, typename Out>
__global__ void __launch_bounds__(4 * WARPGROUP, 1)
    convolve_by_wgmma(const __grid_constant__ Raster raster, In in, Bias bias, Out out,
                      const char* packed, Shape<u32, 4> tiles, Rooms rooms) {
  constexpr u32 ROWS = 128 * SLABS, COLUMNS = Mma::COLUMNS, SLICE_BYTES = WORDS * COLUMNS * 16;
  constexpr u32 DEPTH = WORDS * 16 / sizeof(typename In::Element);
  const u32 memory = u32(__cvta_generic_to_shared(dynamic_shared<char>())) + 127 & ~127u;
  const u32 halo_bytes = WORDS * rooms.plane_bytes,
            first_halo = memory + rooms.slices * SLICE_BYTES;
  Queue slices = {first_halo + rooms.halos * halo_bytes, rooms.slices};
  Queue halos = {slices.end(), rooms.halos};
  if (threadIdx.x == 0) {
    slices.init(1, MULTIPLYING_WARPS);
    halos.init(GATHERING_WARPS * WARP, MULTIPLYING_WARPS);
  }
  meet<1>();

  const u32 slice_count = (raster.channels + DEPTH - 1) / DEPTH * raster.tap_count;
  const u32 warp = shuffle(warp_id(), 0);
  if (warp <= GATHERING_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
    for (u32 number = blockIdx.x; number < tiles.count; number += gridDim.x) {
      const auto tile = tiles.unravel(number);
      if (warp < GATHERING_WARPS) {
        for (u32 channel = 0; channel < raster.channels; channel += DEPTH) {
          for (u32 tap = 0; tap < raster.tap_count; ++tap) {
            if (!raster.taps[tap].span) continue;
            halos.await_empty();
            gather<WORDS, PACKED_IN>(first_halo + halos.stage * halo_bytes, rooms.plane_bytes, in,
                                     raster, raster.taps[tap], tile[1] * ROWS,
                                     tile[2] * raster.channels + channel, raster.channels - channel,
                                     halos.full());
            halos.advance();
          }
        }
      } else if (lane_id() == 0) {
        take_turn();
        const u64 first = u64(tile[2] * tiles.sizes[0].value + tile[0]) * slice_count;
#pragma unroll 1
        for (u32 slice = 0; slice < slice_count; ++slice, slices.advance()) {
          slices.await_empty();
          slices.full().arrive_expecting(SLICE_BYTES);
          copy_in_bulk(memory + slices.stage * SLICE_BYTES, packed + (first + slice) * SLICE_BYTES,
                       SLICE_BYTES, slices.full());
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    const u32 own = warp - GATHERING_WARPS - 1;
    for (u32 number = blockIdx.x; number < tiles.count; number += gridDim.x) {
      const auto tile = tiles.unravel(number);
      const u32 filter = tile[2] * raster.filters + tile[0] * COLUMNS;
      const u32 filters = raster.filters - tile[0] * COLUMNS;
      Array<Array<float, COLUMNS / 2>, SLABS> totals;
      if constexpr (is_given<Bias>) start_from_bias(totals, bias, filter, filters);
      if constexpr (!is_given<Bias>) define_registers(totals);
      Barrier used_slice = {}, used_halo = {};
      u32 halo = 0;
      for (u32 slice = 0, tap = 0; slice < slice_count; ++slice) {
        const bool opens_band = raster.taps[tap].span;
        if (opens_band) {
          halos.await_full();
          show_to_copy_engine();
          halo = first_halo + halos.stage * halo_bytes + own / 4 * SLABS * 64 * 16;
        }
        slices.await_full();
        const u64 a = describe_planes(halo + raster.taps[tap].shift * 16, rooms.plane_bytes, SLABS);
        const u64 b = describe_planes(memory + slices.stage * SLICE_BYTES, COLUMNS * 16, 1);
        start_multiplies();
#pragma unroll
        for (int word = 0; word < WORDS; word += 2) {
#pragma unroll
          for (int slab = 0; slab < SLABS; ++slab) {
            Mma::multiply(totals[slab], moved(a, word * rooms.plane_bytes + slab * 128),
                          moved(b, word * COLUMNS * 16), is_given<Bias> || slice > 0 || word > 0);
          }
        }
        commit_multiplies();
        await_multiplies<1>();
        if (slice > 0 && lane_id() == 0) {
          used_slice.arrive();
          if (opens_band) used_halo.arrive();
        }
        used_slice = slices.empty();
        slices.advance();
        if (opens_band) {
          used_halo = halos.empty();
          halos.advance();
        }
        tap = tap + 1 == raster.tap_count ? 0 : tap + 1;
      }
      await_multiplies<0>();
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) pin(totals[slab]);
      if (lane_id() == 0) {
        used_slice.arrive();
        used_halo.arrive();
      }
      store_totals<PACKED_OUT>(totals, raster, out, tile[1] * ROWS + own * 16 * SLABS, filter,
                               filters);
    }
  }
}
