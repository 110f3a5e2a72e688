// A step that is compiled for its length and its traits.
//
// A block takes ROWS rows, with LANES threads on each, and a thread a butterfly at a time. The
// first pass reads global memory and the last writes it, so 1,024 values go through shared memory
// twice. Lanes run over the digits that are done, the highest digit first. Its stride is odd, which
// keeps them in different banks, and in the last pass it makes them write neighbouring frequencies.
#include "dependent_launch.cuh"
#include "step.cuh"

template <u32... RADICES>
struct Digits {
  static constexpr int COUNT = sizeof...(RADICES);
  static constexpr u32 LENGTH = (RADICES * ...);

  static INLINE constexpr u32 radix(int pass) {
    constexpr u32 radices[] = {RADICES...};
    return radices[pass];
  }

  // The product of the radices before a pass.
  static INLINE constexpr u32 span(int pass) { return pass ? span(pass - 1) * radix(pass - 1) : 1; }

  static INLINE constexpr u32 stride(int pass) { return LENGTH / span(pass + 1) | (pass == 0); }

  // The place in shared memory of a butterfly's first value.
  template <int PASS, int DIGIT = 0>
  static INLINE u32 place(u32 butterfly) {
    if constexpr (DIGIT == PASS) {
      return butterfly;
    } else {
      constexpr u32 RADIX = radix(DIGIT), STRIDE = stride(DIGIT);
      return butterfly % RADIX * STRIDE + place<PASS, DIGIT + 1>(butterfly / RADIX);
    }
  }
};

// Runs the passes from PASS on. A step that RETURNS then runs them BACK, each transposed, which
// takes reversed digits to their natural order.
template <typename Length, u32 TRAITS, u32 ROWS, u32 LANES, u32 PITCH, int PASS, bool BACK,
          typename Step>
INLINE void passes(const Step& step) {
  using Real = typename Step::Real;
  constexpr u32 RADIX = Length::radix(PASS), SPAN = Length::span(PASS);
  constexpr u32 STRIDE = Length::stride(PASS), BUTTERFLIES = Length::LENGTH / RADIX;
  constexpr bool IS_LOWEST = PASS == Length::COUNT - 1, READS = PASS == 0 && !BACK;
  constexpr bool TURNS = IS_LOWEST && TRAITS & RETURNS;
  constexpr bool WRITES = TRAITS & RETURNS ? PASS == 0 && (BACK || TURNS) : IS_LOWEST;

  // A convolution's signal and its results take at most the first half of a row.
  const auto is_spare = [](u32 j) { return TRAITS & RETURNS && 2 * j >= RADIX; };

  // A convolution starts while its filter is being made, and until now has only read its source.
  if constexpr (TURNS || (READS && TRAITS & READS_ONES)) take_turn();

  const Seat seat = Seat::of_thread(TRAITS & (WRITES ? WRITES_ACROSS : READS_ACROSS), ROWS, LANES);
  const auto row = step.row(ROWS, seat);
#pragma unroll
  for (u32 first = 0; first < BUTTERFLIES; first += LANES) {
    const u32 butterfly = first + seat.lane;
    if (!row.exists || (first + LANES > BUTTERFLIES && butterfly >= BUTTERFLIES)) break;
    auto* const held = dynamic_shared<Complex<Real>>() + seat.row * PITCH +
                       Length::template place<PASS>(butterfly);
    const Phase phase = step.turn.template times<Real>(butterfly / SPAN * SPAN);

    auto x = unrolled<RADIX>([&](u32 j) {
      return READS ? step.fetch(TRAITS, row, butterfly + j * BUTTERFLIES) : held[j * STRIDE];
    });
    if constexpr (READS) {
#pragma unroll
      for (u32 j = 0; j < RADIX; ++j) {
        x[j] = is_spare(j) ? Complex<Real>{}
                           : step.prepared(TRAITS, row, butterfly + j * BUTTERFLIES, x[j]);
      }
    }
    if constexpr (BACK) twiddle(x, phase);
    x = dft(x);
    if constexpr (!BACK && !IS_LOWEST) twiddle(x, phase);
    if constexpr (TURNS) {
      x = dft(unrolled<RADIX>([&](u32 k) { return step.filtered(butterfly + k * SPAN, x[k]); }));
    }
#pragma unroll
    for (u32 k = 0; k < RADIX; ++k) {
      if constexpr (WRITES) {
        if (!is_spare(k)) step.write(TRAITS, row, butterfly + k * BUTTERFLIES, x[k]);
      } else {
        held[k * STRIDE] = x[k];
      }
    }
  }
  if constexpr (!WRITES) {
    constexpr bool GOES_BACK = BACK || TURNS;
    __syncthreads();
    passes<Length, TRAITS, ROWS, LANES, PITCH, GOES_BACK ? PASS - 1 : PASS + 1, GOES_BACK>(step);
  }
}

template <typename Length, u32 TRAITS, u32 ROWS, u32 LANES, u32 PITCH, int RESIDENT, typename Step>
__global__ void __launch_bounds__(ROWS* LANES, RESIDENT) fft_unrolled(const Step step) {
  passes<Length, TRAITS, ROWS, LANES, PITCH, 0, false>(step);
}
