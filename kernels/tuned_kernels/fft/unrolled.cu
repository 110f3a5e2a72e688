// A step that is compiled for its length and its traits.
//
// A block takes ROWS rows, and its THREADS share out the butterflies of all of them. The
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
template <typename Length, u32 TRAITS, u32 ROWS, u32 THREADS, u32 PITCH, int PASS, bool BACK,
          typename Step>
INLINE void passes(const Step& step) {
  using Real = typename Step::Real;
  constexpr u32 RADIX = Length::radix(PASS), SPAN = Length::span(PASS);
  constexpr u32 STRIDE = Length::stride(PASS), BUTTERFLIES = Length::LENGTH / RADIX;
  constexpr bool IS_LOWEST = PASS == Length::COUNT - 1, READS = PASS == 0 && !BACK;
  constexpr bool TURNS = IS_LOWEST && TRAITS & RETURNS;
  constexpr bool IS_LAST = TRAITS & RETURNS ? PASS == 0 && (BACK || TURNS) : IS_LOWEST;
  constexpr bool WRITES = IS_LAST && !(TRAITS & UNFOLDED);
  constexpr bool STARTS_CONVOLUTION = TRAITS & CHIRPED && !(TRAITS & READS_ONES);

  // A real signal's frequencies whose lowest digit is past KEPT are conjugates of the others.
  constexpr bool PRUNES = TRAITS & HALVED && !(TRAITS & (CHIRPED | DECHIRPED));
  constexpr u32 FIRST = Length::radix(0), KEPT = PRUNES ? FIRST / 2 + 1 : FIRST;
  constexpr u32 NEEDED = PASS ? BUTTERFLIES / FIRST * KEPT : BUTTERFLIES;

  // A convolution's signal and results take half of its length, or else two thirds and one third.
  const auto is_read = [](u32 j) {
    return !STARTS_CONVOLUTION || (TRAITS & HALVED ? 3 * j < 2 * RADIX : 2 * j <= RADIX);
  };
  const auto is_written = [](u32 k) {
    return !(TRAITS & DECHIRPED) || (TRAITS & HALVED ? 3 : 2) * k <= RADIX;
  };

  // A convolution starts while its filter is being made, and until now has only read its source.
  if constexpr (!STARTS_CONVOLUTION ? READS : IS_LOWEST) take_turn();

#pragma unroll
  for (u32 first = 0; first < ROWS * NEEDED; first += THREADS) {
    const u32 number = first + threadIdx.x;
    const Seat seat =
        Seat::number(number, TRAITS & (WRITES ? WRITES_ACROSS : READS_ACROSS), ROWS, NEEDED);
    const auto row = step.row(ROWS, seat);
    if (!row.exists || (first + THREADS > ROWS * NEEDED && number >= ROWS * NEEDED)) break;
    const u32 butterfly = PRUNES && PASS ? seat.lane / KEPT * FIRST + seat.lane % KEPT : seat.lane;
    auto* const held = dynamic_shared<Complex<Real>>() + seat.row * PITCH +
                       Length::template place<PASS>(butterfly);
    const Phase phase = step.turn.template times<Real>(butterfly / SPAN * SPAN);

    auto x = unrolled<RADIX>([&](u32 j) {
      if (!READS) return held[j * STRIDE];
      return is_read(j) ? step.fetch(TRAITS, row, butterfly + j * BUTTERFLIES) : Complex<Real>{};
    });
    if constexpr (READS) {
#pragma unroll
      for (u32 j = 0; j < RADIX; ++j) {
        if (is_read(j)) x[j] = step.prepared(TRAITS, row, butterfly + j * BUTTERFLIES, x[j]);
      }
    }
    if constexpr (BACK) twiddle(x, phase);
    x = dft(x);
    if constexpr (!BACK && !IS_LOWEST) twiddle(x, phase);
    if constexpr (TURNS) {
      x = dft(
          unrolled<RADIX>([&](u32 k) { return step.filtered(row, butterfly + k * SPAN, x[k]); }));
    }
#pragma unroll
    for (u32 k = 0; k < RADIX; ++k) {
      const u32 frequency = butterfly + k * BUTTERFLIES;
      if constexpr (!IS_LAST) {
        if (PASS || k < KEPT) held[k * STRIDE] = x[k];
      } else if constexpr (!WRITES) {
        if (is_written(k)) held[k * STRIDE] = step.dechirped(TRAITS, frequency, x[k]);
      } else if (PRUNES && PASS && 2 * k >= RADIX - 1 && 2 * frequency > Length::LENGTH) {
        const Complex<Real> conjugate = {x[k].re, -x[k].im};
        if (2 * butterfly % FIRST) step.write(TRAITS, row, Length::LENGTH - frequency, conjugate);
      } else if (is_written(k)) {
        step.write(TRAITS, row, frequency, x[k]);
      }
    }
  }
  if constexpr (!IS_LAST) {
    constexpr bool GOES_BACK = BACK || TURNS;
    __syncthreads();
    passes<Length, TRAITS, ROWS, THREADS, PITCH, GOES_BACK ? PASS - 1 : PASS + 1, GOES_BACK>(step);
  }
}

// Writes a real signal's spectrum, from that of its values in pairs, which the passes have left.
template <typename Length, u32 TRAITS, u32 ROWS, u32 THREADS, u32 PITCH, typename Step>
INLINE void unfold(const Step& step) {
  const Seat seat = Seat::number(threadIdx.x, TRAITS & WRITES_ACROSS, ROWS, THREADS / ROWS);
  const auto row = step.row(ROWS, seat);
  const auto* const held = dynamic_shared<typename Step::Value>() + seat.row * PITCH;
  const auto result = [&](u32 k) {
    constexpr u32 PART = Length::LENGTH / Length::radix(0), STRIDE = Length::stride(0);
    if constexpr (TRAITS & RETURNS) return held[k / PART * STRIDE + k % PART];
    return held[Length::template place<Length::COUNT - 1>(k)];
  };
  __syncthreads();
  if (!row.exists) return;
#pragma unroll 2
  for (u32 k = seat.lane; 2 * k <= step.period; k += THREADS / ROWS) {
    step.write_unfolded(TRAITS, row, k, result(k), result(k ? step.period - k : 0));
  }
}

template <typename Length, u32 TRAITS, u32 ROWS, u32 THREADS, u32 PITCH, int RESIDENT,
          typename Step>
__global__ void __launch_bounds__(THREADS, RESIDENT) fft_unrolled(const Step step) {
  passes<Length, TRAITS, ROWS, THREADS, PITCH, 0, false>(step);
  if constexpr (TRAITS & UNFOLDED) unfold<Length, TRAITS, ROWS, THREADS, PITCH>(step);
}
