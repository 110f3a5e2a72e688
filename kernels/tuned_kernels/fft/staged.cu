// A step of any length and traits: both are run-time values, so one kernel serves a precision.
//
// A block copies its rows to shared memory, makes the passes there, and copies the frequencies out.
// Threads map to butterflies as in `unrolled.cu`.
#include "step.cuh"

constexpr int MOST_DIGITS = 12, MOST_THREADS = 512;
constexpr int LOADS_IN_FLIGHT = 4;

struct Digit {
  Divisor<u32> radix;
  u32 stride, butterflies, span;
};

struct Schedule {
  u32 traits, rows, lanes, pitch, length, passes;
  Divisor<u32> part;  // The length, over its highest digit's radix.
  Digit digits[MOST_DIGITS];

  // Where a value lies before the passes.
  INLINE u32 natural_place(u32 index) const {
    return index + part.divide(index) * (digits[0].stride - part.value);
  }

  // Where the lowest `count` digits of `number` lead. They are taken off it.
  INLINE u32 reversed_place(u32& number, u32 count) const {
    u32 place = 0;
#pragma unroll 1
    for (u32 d = 0; d < count; ++d) {
      const u32 rest = digits[d].radix.divide(number);
      place += (number - rest * digits[d].radix.value) * digits[d].stride;
      number = rest;
    }
    return place;
  }

  INLINE u32 frequency_place(u32 frequency) const { return reversed_place(frequency, passes); }
};

// A pass that goes `back` is transposed, and takes reversed digits towards their natural order.
template <int RADIX, typename Real>
INLINE void butterflies(Complex<Real>* row, u32 lane, const Schedule& schedule, u32 pass, bool back,
                        Fraction turn) {
  const Digit digit = schedule.digits[pass];
  const bool is_lowest = pass == schedule.passes - 1;
#pragma unroll 1
  for (u32 butterfly = lane; butterfly < digit.butterflies; butterfly += schedule.lanes) {
    u32 rest = butterfly;
    const u32 place = schedule.reversed_place(rest, pass);
    Complex<Real>* const held = row + place + rest;
    auto x = unrolled<RADIX>([&](u32 j) { return held[j * digit.stride]; });
    // A loop, so that the code of each half stands once.
#pragma unroll 1
    for (u32 half = 0; half < 2; ++half) {
      if (half == back) {
        x = dft(x);
      } else if (!is_lowest) {
        twiddle(x, turn.times<Real>(rest * digit.span));
      }
    }
#pragma unroll
    for (u32 k = 0; k < RADIX; ++k) held[k * digit.stride] = x[k];
  }
}

template <int... RADICES, typename... Arguments>
INLINE void with_radix(u32 radix, const Arguments&... arguments) {
  ((radix == RADICES ? butterflies<RADICES>(arguments...) : void()), ...);
}

template <typename Step>
__global__ void __launch_bounds__(MOST_THREADS, 1)
    fft_staged(const Step step, const Schedule schedule) {
  using Value = typename Step::Value;
  const u32 traits = schedule.traits, lanes = schedule.lanes, length = schedule.length;

  Seat seat = Seat::number(threadIdx.x, traits & READS_ACROSS, schedule.rows, lanes);
  auto row = step.row(schedule.rows, seat);
  Value* held = dynamic_shared<Value>() + seat.row * schedule.pitch;
#pragma unroll 1
  for (u32 first = seat.lane; row.exists && first < length; first += LOADS_IN_FLIGHT * lanes) {
    const auto fetched = unrolled<LOADS_IN_FLIGHT>([&](u32 i) {
      return first + i * lanes < length ? step.fetch(traits, row, first + i * lanes) : Value{};
    });
#pragma unroll
    for (u32 i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const u32 j = first + i * lanes;
      if (j < length) held[schedule.natural_place(j)] = step.prepared(traits, row, j, fetched[i]);
    }
  }
  __syncthreads();

  const u32 passes = schedule.passes;
#pragma unroll 1
  for (u32 done = 0; done < (traits & RETURNS ? 2 * passes : passes); ++done) {
    if (done == passes) {
#pragma unroll 1
      for (u32 k = seat.lane; row.exists && k < length; k += lanes) {
        Value& value = held[schedule.frequency_place(k)];
        value = step.filtered(row, k, value);
      }
      __syncthreads();
    }
    const bool back = done >= passes;
    const u32 pass = back ? 2 * passes - 1 - done : done;
    if (row.exists) {
      with_radix<2, 3, 4, 5, 7, 8, 11, 13, 16>(schedule.digits[pass].radix.value, held, seat.lane,
                                               schedule, pass, back, step.turn);
    }
    __syncthreads();
  }

  seat = Seat::number(threadIdx.x, traits & WRITES_ACROSS, schedule.rows, lanes);
  row = step.row(schedule.rows, seat);
  held = dynamic_shared<Value>() + seat.row * schedule.pitch;
  const auto result = [&](u32 k) {
    return held[traits & RETURNS ? schedule.natural_place(k) : schedule.frequency_place(k)];
  };
  const u32 count = traits & UNFOLDED ? step.period / 2 + 1 : length;
#pragma unroll 1
  for (u32 k = seat.lane; row.exists && k < count; k += lanes) {
    if (traits & UNFOLDED) {
      const auto finished = [&](u32 j) { return step.dechirped(traits, j, result(j)); };
      step.write_unfolded(traits, row, k, finished(k), finished(k ? step.period - k : 0));
    } else {
      step.write(traits, row, k, result(k));
    }
  }
}
