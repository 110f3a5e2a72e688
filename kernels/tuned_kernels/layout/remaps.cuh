// The rules that choose among other rules, or move the place at which one is read. `sources.cuh`
// says what a rule is.
#pragma once

#include "sources.cuh"

// One dimension of a source, and where along it a position falls, which may be past either end.
template <typename Form>
struct Axis {
  Form coordinate;
  typename Form::Offset size, stride;
};

template <typename T>
constexpr int LENGTH = 0;
template <typename T, int N>
constexpr int LENGTH<Array<T, N>> = N;

// `inner` where a position is within every axis, and `frame` around it.
template <typename Axes, typename Inner, typename Frame>
struct Framed {
  using Value = typename Inner::Value;

  Axes axes;
  Inner inner;
  Frame frame;

  template <typename Position>
  INLINE Value element(const Position& position) const {
    bool is_inside = true;
#pragma unroll
    for (int a = 0; a < LENGTH<Axes>; ++a) is_inside &= axes[a].coordinate(position) < axes[a].size;
    return is_inside ? inner.element(position) : frame.element(position);
  }

  template <typename Position>
  INLINE bool pack(const Position& position, Pack& pack) const {
    bool is_inside = true, is_outside = false;
#pragma unroll
    for (int a = 0; a < LENGTH<Axes>; ++a) {
      const auto first = axes[a].coordinate(position), size = axes[a].size;
      const auto last = first + axes[a].coordinate.template across_pack<Value>();
      is_inside &= first < size && last < size;
      // Both ends are outside, and on the same side.
      is_outside |= first >= size && last >= size && as_signed(first ^ last) >= 0;
    }
    if (is_outside) return frame.pack(position, pack);
    return is_inside && inner.pack(position, pack);
  }
};

enum class Edge { reflect, replicate, circular };

// `inner`, with each coordinate that is past an end brought back within it.
template <Edge EDGE, typename Axes, typename Inner>
struct Folded {
  using Value = typename Inner::Value;

  Axes axes;
  Inner inner;

  // How far a coordinate must move.
  template <typename Offset>
  static INLINE Offset correction(Offset coordinate, Offset size) {
    const bool is_before = as_signed(coordinate) < 0;
    if (coordinate < size) return 0;
    if constexpr (EDGE == Edge::circular) return is_before ? size : -size;
    const Offset to_edge = (is_before ? 0 : size - 1) - coordinate;
    return EDGE == Edge::reflect ? 2 * to_edge : to_edge;
  }

  template <typename Offset, int RANK>
  INLINE Offset shift(const Array<Offset, RANK>& position) const {
    Offset sum = 0;
#pragma unroll
    for (int a = 0; a < LENGTH<Axes>; ++a) {
      sum += correction(axes[a].coordinate(position), axes[a].size) * axes[a].stride;
    }
    return sum;
  }

  template <typename Position>
  INLINE Value element(const Position& position) const {
    return inner.element(position, shift(position));
  }

  // A correction never grows along an axis, so one that is equal at both ends holds throughout.
  template <typename Position>
  INLINE bool pack(const Position& position, Pack& pack) const {
    Position last = position;
    last[0] += PER_PACK<Value> - 1;
    return shift(position) == shift(last) && inner.pack(position, pack, shift(position));
  }
};

// Rules laid end to end. Piece n holds from `starts[n]` up to `starts[n + 1]` of `along`.
template <typename Form, typename Starts, typename Rules>
struct Pieces {
  using Offset = typename Form::Offset;
  using Position = typename Form::Position;

  Form along;
  Starts starts;
  Rules pieces;

  using Value = decltype(pieces[0].element(Position{}));

  INLINE int find(Offset place) const {
    int n = 0;
#pragma unroll
    for (int step = LENGTH<Rules> / 2; step > 0; step /= 2) {
      n += starts[n + step] <= place ? step : 0;
    }
    return n;
  }

  INLINE Value element(const Position& position) const {
    return pieces[find(along(position))].element(position);
  }

  INLINE bool pack(const Position& position, Pack& pack) const {
    const Offset place = along(position);
    const int n = find(place);
    return place + along.template across_pack<Value>() < starts[n + 1] &&
           pieces[n].pack(position, pack);
  }
};

// `inner`, whose slice n of `count` is stretched from `starts[n]` up to `starts[n + 1]` of `along`.
// `total` is the sum of the lengths, or the least of them if that is negative. Unless it is the
// size of the output, the result is zeros and a fault.
template <typename Form, typename Starts, typename Total, typename Size, typename Inner>
struct Stretched {
  using Value = typename Inner::Value;
  using Offset = typename Form::Offset;
  using Position = typename Form::Position;

  Form along;
  Starts starts;
  Total total;
  Size size;
  Offset count, stride;
  Inner inner;

  INLINE Offset shift(const Position& position) const {
    const i64 place = along(position);
    Offset n = 0;
    for (Offset candidates = count; candidates > 1; candidates -= candidates / 2) {
      n += starts[n + candidates / 2] <= place ? candidates / 2 : 0;
    }
    return n * stride;
  }

  INLINE Value element(const Position& position) const {
    if (*total == size.size) return inner.element(position, shift(position));
    if (along(position) == 0) report();
    return {};
  }

  INLINE bool pack(const Position& position, Pack& pack) const {
    return along.weights[0] == 0 && *total == size.size &&
           inner.pack(position, pack, shift(position));
  }

  // The last position of the longer is out of range in the shorter.
  INLINE void report() const {
    const bool falls_short = 0 <= *total && *total < size.size;
    const Bounds shorter = {size.fault, size.op, falls_short ? *total : size.size};
    shorter.report(falls_short ? size.size - 1 : *total - (*total > 0));
  }
};
