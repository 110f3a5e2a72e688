// What the kernels for small groups share. See `bundled.cu`, and `bundles.py` for the arguments.
//
// A block works on a tile of pixels at a time. It holds the patch of the image that lies under the
// tile in shared memory, with each pixel's channels together whatever the image's layout.
#pragma once

#include "guarded_load.cuh"
#include "quarters.cuh"
#include "rows.cuh"
#include "shared.cuh"

constexpr u32 WARPS = 4, THREADS = WARPS * WARP, OUTSIDE = ~0u;

// x, y and the image. A coordinate in the padding before an image wraps round, beyond its end.
using Pixel = Array<u32, 3>;

struct Groups {
  Divisor<u32> filters;  // Those of one group, which has `depth` channels.
  u32 depth, all_filters;

  INLINE u32 first_channel(u32 filter) const { return filters.divide(filter) * depth; }
};

// How a window is read: in whole words, or by elements with lanes along the channels or the pixels.
enum class Reading { words, channels, pixels };

// A `box` of a tensor's pixels, which are `steps` apart and `advance` with the tile. In shared
// memory each of so many `lines` has one pixel's `words` of 16 bytes, and is `pitch` bytes long.
struct Window {
  Shape<u32, 3> box;
  Pixel sizes, origin, advance, steps;
  Divisor<u32> lines, words;
  u32 pitch, channels;

  INLINE Pixel corner(const Pixel& tile) const {
    return unrolled<3>([&](int d) { return origin[d] + tile[d] * advance[d]; });
  }

  // Where a line's first channel lies in `tensor`, or OUTSIDE.
  template <typename Source>
  INLINE u32 offset(const Source& tensor, const Pixel& corner, u32 line) const {
    const Pixel in_box = box.unravel(line);
    const Pixel at = unrolled<3>([&](int d) { return corner[d] + in_box[d] * steps[d]; });
    const bool is_inside =
        line < box.count & at[0] < sizes[0] & at[1] < sizes[1] & at[2] < sizes[2];
    const auto& strides = tensor.strides;
    return is_inside ? at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[3] : OUTSIDE;
  }

  // Starts to copy the channels from `first` on, with zeros for what the tensor lacks.
  template <Reading READING, typename Source>
  INLINE void stage_in(char* room, const Source& tensor, const Pixel& tile, u32 first) const {
    using Element = typename Source::Element;
    constexpr int N = 16 / sizeof(Element);
    struct Move {
      const Element* from;
      Word<16>* to;
      u32 available;
    };
    const Pixel start = corner(tile);
    const u32 count = lines.value * words.value;
    const auto move_of = [&](u32 number) -> Move {
      constexpr bool BY_PIXELS = READING == Reading::pixels;
      const Divisor<u32>& run = BY_PIXELS ? lines : words;
      const u32 outer = run.divide(number), inner = number - outer * run.value;
      const u32 line = BY_PIXELS ? inner : outer, word = BY_PIXELS ? outer : inner;
      const u32 pixel = offset(tensor, start, line), channel = first + word * N;
      const bool is_there = number < count & pixel != OUTSIDE & channel < channels;
      return {tensor.data + (pixel + channel * tensor.strides[2]),
              reinterpret_cast<Word<16>*>(room + (line * pitch + 16 * word)),
              is_there ? channels - channel : 0};
    };

    if constexpr (READING == Reading::words && N == 8) {
#pragma unroll 2
      for (u32 number = threadIdx.x; number < count; number += THREADS) {
        const Move move = move_of(number);
        if (move.available) stage(move.to, reinterpret_cast<const Word<16>*>(move.from));
        if (!move.available) *move.to = {};
      }
    } else {
      constexpr int RUN = READING == Reading::words ? N : 1, IN_FLIGHT = RUN > 1 ? 6 : 4;
#pragma unroll 1
      for (u32 number = threadIdx.x; number < count; number += IN_FLIGHT * THREADS) {
        const auto moves =
            unrolled<IN_FLIGHT>([&](int i) { return move_of(number + i * THREADS); });
        const auto held = unrolled<IN_FLIGHT>([&](int i) {
          return unrolled<N / RUN>([&](u32 e) {
            const Element* const from = moves[i].from + u64(e) * tensor.strides[2];
            return load_if<RUN * sizeof(Element)>(e < moves[i].available, from);
          });
        });
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          const auto stored = bit_cast<Array<Element, N>>(held[i]);
          const auto ready = unrolled<N>([&](int e) { return for_tensor_cores(stored[e]); });
          if (number + i * THREADS < count) *moves[i].to = bit_cast<Word<16>>(ready);
        }
      }
    }
  }
};

// The tiles' two windows. `moves` are the bytes in the `patch` from a `result` to its neighbours.
struct Tiles {
  Shape<u32, 3> counts;
  Window patch, results;
  Pixel moves;

  INLINE u32 place_in_patch(u32 result) const {
    const Pixel at = results.box.unravel(result);
    return at[0] * moves[0] + at[1] * moves[1] + at[2] * moves[2];
  }
};

// The bytes from a result's place in the patch to one of its terms. Those are numbered by tap, and
// within that by unit of UNIT_BYTES. An odd last term is repeated, to fill its step.
template <int UNITS, int UNIT_BYTES, int TAPS>
INLINE u32 place_of_term(const Array<u32, TAPS>& places, int term) {
  term = term < TAPS * UNITS ? term : TAPS * UNITS - 1;
  return places[term / UNITS] + term % UNITS * UNIT_BYTES;
}
