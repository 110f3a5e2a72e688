// One launch's share of a transform: forward transforms of rows that fit in shared memory, with all
// else done as values are read and written. `route.py` says how steps make up a transform.
//
// A row is transformed in place, a pass for each digit of its length, the highest first. A pass
// replaces its digit of a position by a digit of the frequency, the lowest first, so frequencies
// end up at their reversed digits. No thread writes what another reads in the same pass.
#pragma once

#include "butterflies.cuh"
#include "layout.cuh"
#include "shared.cuh"

// `Trait` in `step.py` says what each means.
enum Trait : u32 {
  READS_ACROSS = 1 << 0,
  READS_REAL = 1 << 1,
  READS_ONES = 1 << 2,
  PADDED = 1 << 3,
  MIRRORED = 1 << 4,
  HERMITIAN = 1 << 5,
  FOLDED = 1 << 6,
  CHIRPED = 1 << 7,
  TWIDDLED = 1 << 8,
  RETURNS = 1 << 9,
  HALVED = 1 << 10,
  DECHIRPED = 1 << 11,
  UNFOLDED = 1 << 12,
  CROPPED = 1 << 13,
  WRITES_REAL = 1 << 14,
  WRITES_ACROSS = 1 << 15,
};

// The row of its block's tile that a thread works on, and its place among those that share the row.
struct Seat {
  u32 row, lane;

  static INLINE Seat number(u32 number, bool across, u32 rows, u32 lanes) {
    if (rows == 1) return {0, number};
    return across ? Seat{number % rows, number / rows} : Seat{number / lanes, number % lanes};
  }
};

// A source or a sink. It holds signals of `count` values, and a row is every `gap`th of one signal.
template <typename Real, typename Offset, int RANK>
struct End {
  void* data;
  Offset strides[RANK];  // From a row's position to its signal's start,
  Offset origins[RANK];  // and to the index of its first value in that signal.
  Offset stride, gap, count;
  Real re_factor, im_factor;  // They scale, conjugate and negate.

  INLINE Complex<Real> scaled(Complex<Real> value) const {
    return {value.re * re_factor, value.im * im_factor};
  }
};

template <typename Real_, typename Offset_, int RANK>
struct Step {
  using Real = Real_;
  using Offset = Offset_;
  using Value = Complex<Real>;

  Shape<Offset, RANK> rows;
  End<Real, Offset, RANK> source, sink;
  Offset harmonics[RANK];  // From a row's position to the multiple of `twiddle` that it turns by.
  Offset period;           // The length about which a source is mirrored or folded.
  Fraction turn, twiddle, chirp, fold;
  const Value* filter;

  struct Row {
    bool exists;
    Offset source_start, source_origin, sink_start, sink_origin, harmonic;
  };

  INLINE Row row(u32 rows_per_block, Seat seat) const {
    const Offset number = Offset(blockIdx.x) * rows_per_block + seat.row;
    const auto position = rows.unravel(number);
    Row row = {number < rows.count};
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      row.source_start += position[d] * source.strides[d];
      row.source_origin += position[d] * source.origins[d];
      row.sink_start += position[d] * sink.strides[d];
      row.sink_origin += position[d] * sink.origins[d];
      row.harmonic += position[d] * harmonics[d];
    }
    return row;
  }

  // Value j of a row as it is stored. Nothing here waits for the load.
  INLINE Value fetch(u32 traits, const Row& row, u32 j) const {
    const Offset index = stored_index(traits, source_index(row, j));
    if (traits & PADDED && index >= source.count) return {};
    return traits & READS_ONES ? Value{1, 0} : stored(traits, row, index);
  }

  INLINE Value stored(u32 traits, const Row& row, Offset index) const {
    const Offset at = row.source_start + index * source.stride;
    if (traits & READS_REAL) return {static_cast<const Real*>(source.data)[at], 0};
    return static_cast<const Value*>(source.data)[at];
  }

  // What is transformed in place of the `value` that was fetched.
  INLINE Value prepared(u32 traits, const Row& row, u32 j, Value value) const {
    const Offset index = source_index(row, j);
    value = source.scaled(value);
    if (traits & READS_REAL) value.im = 0;  // As a constant, which saves arithmetic.
    if (traits & HERMITIAN) {
      if (2 * index > period) value.im = -value.im;
      if (index == 0 || 2 * index == period) value.im = 0;
    }
    if (traits & FOLDED) value = folded(traits, row, index, value);
    if (!(traits & (CHIRPED | TWIDDLED))) return value;
    const Offset chirp_index = traits & READS_ONES ? stored_index(traits, index) : index;
    return value * root<Real>(traits & CHIRPED ? chirp_phase(traits, chirp_index)
                                               : twiddle.times<Real>(j * row.harmonic));
  }

  // A Hermitian spectrum of twice the period becomes one whose transform has the real results in
  // pairs: the even ones as its real parts, and the odd ones as its imaginary parts.
  INLINE Value folded(u32 traits, const Row& row, Offset index, Value value) const {
    const bool is_past_end = traits & PADDED && index >= period;
    const Offset opposite = period - index;
    Value other = !is_past_end && opposite < source.count ? stored(traits, row, opposite) : Value{};
    other = source.scaled({other.re, -other.im});
    if (index == 0) value.im = other.im = 0;
    const Value even = value + other, odd = (value - other) * root<Real>(fold.times<Real>(index));
    return is_past_end ? Value{} : Value{even.re - odd.im, even.im + odd.re};
  }

  // Conjugating makes the forward transform that follows an inverse one.
  INLINE Value filtered(const Row& row, u32 k, Value value) const {
    return Value{value.re, -value.im} * filter[source_index(row, k)];
  }

  INLINE void write(u32 traits, const Row& row, u32 k, Value value) const {
    const Offset index = row.sink_origin + k * sink.gap;
    if (traits & CROPPED && index >= sink.count) return;
    store(traits, row, index, dechirped(traits, index, value));
  }

  // Writes frequencies k and period - k of a real signal, given those of its values in pairs.
  INLINE void write_unfolded(u32 traits, const Row& row, u32 k, Value value, Value other) const {
    other.im = -other.im;
    const Value even = value + other;
    const Value odd = times_minus_i((value - other) * root<Real>(fold.times<Real>(k)));
    store(traits, row, k, even + odd);
    if (2 * k < period) store(traits, row, period - k, {even.re - odd.re, odd.im - even.im});
  }

  INLINE Value dechirped(u32 traits, Offset index, Value value) const {
    if (!(traits & DECHIRPED)) return value;
    return Value{value.re, -value.im} * root<Real>(chirp_phase(traits, index));
  }

  INLINE void store(u32 traits, const Row& row, Offset index, Value value) const {
    value = sink.scaled(value);
    const Offset at = row.sink_start + index * sink.stride;
    if (traits & WRITES_REAL) {
      static_cast<Real*>(sink.data)[at] = value.re;
    } else {
      static_cast<Value*>(sink.data)[at] = value;
    }
  }

  INLINE Offset source_index(const Row& row, u32 j) const {
    return row.source_origin + j * source.gap;
  }

  INLINE Offset stored_index(u32 traits, Offset index) const {
    const bool is_late = traits & READS_ONES ? index >= source.count : 2 * index > period;
    return traits & MIRRORED && is_late && index < period ? period - index : index;
  }

  // A step that both chirps and returns holds the whole row, so its squares fit in 32 bits.
  INLINE Phase chirp_phase(u32 traits, u64 index) const {
    if (traits & RETURNS) return chirp.times<Real>(u32(index) * u32(index));
    return chirp.times<Real>(index * index);
  }
};
