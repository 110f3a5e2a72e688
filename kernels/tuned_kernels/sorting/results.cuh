// What each op makes of a sorted row. `finish` is called by the row's whole team, with a `sorted`
// that has the `key` and the `place` of each rank.
//
// The ops that only need some ranks also have `queries`, the `rank` of each, and `answer`, so that
// a selection can stand in for the sort.
#pragma once

#include "bounds.cuh"
#include "keys.cuh"
#include "team.cuh"

template <typename Out, typename Row, typename Value>
INLINE void write_result(const Out& out, const Row& row, typename Row::Offset number, Value value) {
  const auto line = out.row(row.position);
  *line.address({number}) = line.resolve(value);
}

// sort, argsort and topk: the first `count` values and their indices. Either may be absent.
template <typename Values, typename Indices, typename Offset>
struct Listing {
  Values values;
  Indices indices;
  Offset count;

  template <typename Row, typename Key>
  INLINE void put(const Row& row, Offset rank, Key key, Offset place) const {
    if constexpr (is_given<Values>) write_result(values, row, rank, row.value(key, place));
    if constexpr (is_given<Indices>) write_result(indices, row, rank, row.index(place));
  }

  template <typename Row, typename Sorted>
  INLINE void finish(const Row& row, const Sorted& sorted, Lanes team) const {
    if (!team.writes) return;
#pragma unroll 4
    for (Offset rank = team.lane; rank < count; rank += team.lanes) {
      put(row, rank, sorted.key(rank), sorted.place(rank));
    }
  }

  INLINE Offset queries() const { return 1; }
  INLINE Offset rank(Offset, Offset) const { return count - 1; }
};

// The key of some rank, the first place that holds it, and the key of the next rank. In a row that
// has a NaN, every rank's key is NaN's.
template <typename Key, typename Offset>
struct Found {
  Key key, next;
  Offset place;
};

// The first rank that has the same key as `rank`. It gallops, so a short run costs little.
template <typename Sorted, typename Offset>
INLINE Offset start_of_run(const Sorted& sorted, Offset rank) {
  const auto key = sorted.key(rank);
  Offset step = 1;
  for (; step <= rank && sorted.key(rank - step) == key; step *= 2) rank -= step;
  while (step /= 2) {
    if (step <= rank && sorted.key(rank - step) == key) rank -= step;
  }
  return rank;
}

template <typename Results, typename Row, typename Sorted>
INLINE void answer_queries(const Results& results, const Row& row, const Sorted& sorted,
                           Lanes team) {
  using Offset = typename Row::Offset;
  const Offset last = row.along.count - 1;
  for (Offset query = team.lane; team.writes && query < results.queries(); query += team.lanes) {
    const Offset rank = Row::Code::is_nan(sorted.key(last)) ? last : results.rank(query, last + 1);
    const Found<decltype(sorted.key(0)), Offset> found = {sorted.key(rank),
                                                          sorted.key(lesser(rank + 1, last)),
                                                          sorted.place(start_of_run(sorted, rank))};
    results.answer(row, query, found);
  }
}

template <typename Out>
struct Median {
  Out out;

  INLINE u32 queries() const { return 1; }

  template <typename Offset>
  INLINE Offset rank(Offset, Offset width) const {
    return (width - 1) / 2;
  }

  template <typename Row, typename Key, typename Offset>
  INLINE void answer(const Row& row, Offset, Found<Key, Offset> found) const {
    out.put(row, 0, found.key, found.place);
  }

  template <typename Row, typename Sorted>
  INLINE void finish(const Row& row, const Sorted& sorted, Lanes team) const {
    answer_queries(*this, row, sorted, team);
  }
};

enum class Interpolation : u32 { linear, lower, higher, midpoint, nearest };

// `Q` is a vector of `count` fractions, or one as a double.
template <typename Out, typename Q, typename Offset>
struct Quantiles {
  using T = typename Out::Element;

  Out out;
  Q q;
  Bounds bounds;
  Offset count;
  Interpolation interpolation;

  INLINE Offset queries() const { return count; }

  INLINE Offset rank(Offset query, Offset width) const {
    return is_valid(query) ? Offset(position(query, width)) : 0;
  }

  template <typename Row, typename Key>
  INLINE void answer(const Row& row, Offset query, Found<Key, Offset> found) const {
    T value = Order<T>::decode(Order<T>::HIGHEST);
    if (is_valid(query)) {
      const double at = position(query, row.along.count);
      value = row.value(found.key, found.place);
      if (interpolation == Interpolation::linear || interpolation == Interpolation::midpoint) {
        const T weight = at - double(Offset(at));
        const T above = weight ? Order<T>::decode(found.next) : value;
        value = lerp(value, above, interpolation == Interpolation::linear ? weight : T(0.5));
      }
    } else {
      bounds.report(fraction(query) < 0 ? -1 : bounds.size);
    }
    write_result(out, row, query, value);
  }

  template <typename Row, typename Sorted>
  INLINE void finish(const Row& row, const Sorted& sorted, Lanes team) const {
    answer_queries(*this, row, sorted, team);
  }

 private:
  INLINE double fraction(Offset query) const {
    if constexpr (same_type<Q, double>) {
      return q;
    } else {
      return q.read({query});
    }
  }

  INLINE bool is_valid(Offset query) const { return fraction(query) >= 0 && fraction(query) <= 1; }

  // The rank, with a fraction if it is interpolated. PyTorch rounds it to the input's dtype, and
  // so do we while that can tell the ranks apart.
  INLINE double position(Offset query, Offset width) const {
    const double at = width > 1 << 24 ? product(fraction(query), width - 1)
                                      : T(product(T(fraction(query)), width - 1));
    const Offset below = at;
    const double excess = at - double(below);
    switch (interpolation) {
      case Interpolation::lower:
        return below;
      case Interpolation::higher:
        return below + (excess > 0);
      case Interpolation::nearest:
        return below + (excess > 0.5 || excess == 0.5 && below % 2);
      default:
        return at;
    }
  }

  // Rounded, and never fused with the subtraction that follows.
  static INLINE double product(double first, double second) {
#ifdef __CUDA_ARCH__
    return __dmul_rn(first, second);
#else
    return first * second;
#endif
  }

  static INLINE T lerp(T below, T above, T weight) {
    if (above == below) return below;
    const T gap = above - below;
    // An end is infinite, or the two have opposite signs, and then this cannot overflow.
    if (gap - gap != 0) return (1 - weight) * below + weight * above;
    return weight < T(0.5) ? below + weight * gap : above - (1 - weight) * gap;
  }
};

// The least of the commonest values, and its last place. No NaN equals another.
template <typename Out>
struct Mode {
  Out out;

  // The longest run that ends at `first` or at any `step` after it, as the complement of its length
  // and its last rank.
  template <typename Row, typename Sorted, typename Offset>
  static INLINE auto longest_run(const Row& row, const Sorted& sorted, Offset first, Offset step) {
    using Run = Entry<Offset, Offset>;
    Run longest = Run::last();
    for (Offset rank = first; rank < row.along.count; rank += step) {
      const auto key = sorted.key(rank);
      if (Row::Code::is_nan(key)) return lesser(longest, Run::of(~Offset(1), rank));
      if (rank + 1 < row.along.count && sorted.key(rank + 1) == key) continue;
      longest = lesser(longest, Run::of(~(rank + 1 - start_of_run(sorted, rank)), rank));
    }
    return longest;
  }

  template <typename Row, typename Sorted, typename Run>
  INLINE void put_longest(const Row& row, const Sorted& sorted, Lanes team, Run own) const {
    const auto rank = team.least(own).place();
    if (team.writes && team.lane == 0) out.put(row, 0, sorted.key(rank), sorted.place(rank));
  }

  template <typename Row, typename Sorted>
  INLINE void finish(const Row& row, const Sorted& sorted, Lanes team) const {
    using Offset = typename Row::Offset;
    put_longest(row, sorted, team, longest_run(row, sorted, Offset(team.lane), Offset(team.lanes)));
  }
};
