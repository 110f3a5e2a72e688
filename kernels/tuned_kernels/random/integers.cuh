// Uniform integers, and random permutations of which any one element can be found alone.
#pragma once

#include "noise.cuh"

// From 0 to `most`. Each has its fair chance to within most / 2^64 of that chance.
INLINE u64 up_to(u64 bits, u64 most) { return wide_product(bits, most + 1)[1]; }

// The same to within most / 2^128, for ranges of up to 2^64 values.
INLINE u64 up_to(Stream stream, u64 most) {
  const auto words = stream.next<u64>();
  if (most + 1 == 0) return words[0];
  const u64 low = words[0] * (most + 1), carried = low + up_to(words[1], most);
  return up_to(words[0], most) + (carried < low);
}

// The rank of one among `count` random keys.
INLINE u32 rank_among(Stream stream, u32 index, u32 count) {
  const auto own = stream.block<u64>(index / 2);
  const u64 key = index % 2 ? own[1] : own[0];
  const auto precedes = [&](u64 other, u32 place) {
    return place < count && (other < key || (other == key && place < index));
  };
  u32 rank = 0;
#pragma unroll 2
  for (u32 place = 0; place < count; place += 2) {
    const auto keys = stream.block<u64>(place / 2);
    rank += precedes(keys[0], place) + precedes(keys[1], place + 1);
  }
  return rank;
}

// Where a permutation of `count` things, keyed by the stream, sends `index`.
//
// A few things are ranked. For more, it is a Feistel network on a grid of a few more than `count`
// cells: each round shifts every row, or every column, round by a hash of its number. A cell that
// is no index is sent on again. Shifts, unlike the usual xor, give odd permutations as well as even
// ones.
INLINE u64 permuted(Stream stream, u64 index, u64 count) {
  if (count <= 64) return rank_among(stream, index, count);
  constexpr int ROUND_PAIRS = 8, LEAST_SIDE_BITS = 4;  // A smaller grid would need more rounds.
  const int half = (65 - __clzll(count)) / 2,
            bits = half < LEAST_SIDE_BITS ? LEAST_SIDE_BITS : half;
  const u32 mask = (1ull << bits) - 1, needed = (count + mask) >> bits;
  const u32 rows = needed < 1 << LEAST_SIDE_BITS ? 1 << LEAST_SIDE_BITS : needed;

  const auto keys = stream.next();
  const auto hash = [&](u32 x, int round) {
    x = (x + keys[round % 4] + round * 0x9E3779B9u) * 0x7FEB352Du;
    x = (x ^ x >> 15 ^ keys[(round + 1 + round / 4 % 3) % 4]) * 0x846CA68Bu;
    return (x ^ x >> 16) * 0x21F0AAADu;
  };
  u32 row = index >> bits, column = index & mask;
  do {
#pragma unroll
    for (int pair = 0; pair < ROUND_PAIRS; ++pair) {
      column = (column + (hash(row, 2 * pair) >> (32 - bits))) & mask;
      row += wide_product(hash(column, 2 * pair + 1), rows)[1];
      row -= row < rows ? 0 : rows;
    }
    index = u64(row) << bits | column;
  } while (index >= count);
  return index;
}

// A coordinate of a Latin hypercube: each column puts one point in each of `points` equal strata.
template <typename Stored>
INLINE Stored stratified(Stream stream, u64 points, u64 dims, bool scramble) {
  const u64 point = stream.number / dims, dim = stream.number - point * dims;
  const double stratum = permuted(stream.other(points * dims + dim), point, points);
  const Stored value = (stratum + (scramble ? uniform(stream.next<u64>()[0]) : 0.5)) / points;
  // Rounding may have crossed into a neighbouring stratum. A unit in the last place undoes that.
  const double scaled = double(value) * points;
  const int step = (scaled < stratum) - (scaled >= stratum + 1);
  return bit_cast<Stored>(bit_cast<BitsOfSize<sizeof(Stored)>>(value) + step);
}
