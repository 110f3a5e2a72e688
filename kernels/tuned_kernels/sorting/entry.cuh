// A key with its place. Entries order by key and then by place, so no two of a row are equal, and
// any way of sorting them is stable.
#pragma once

#include "bits.cuh"
#include "collectives.cuh"

template <typename Key, typename Place, bool IS_ONE_WORD = sizeof(Key) + sizeof(Place) <= 8>
struct Entry {
  using Bits = BitsOfSize<(sizeof(Key) + sizeof(Place) <= 4 ? 4 : 8)>;

  Bits bits;

  static INLINE Entry of(Key key, Place place) { return {Bits(key) << 8 * sizeof(Place) | place}; }
  // Stands for no entry, and follows every real one.
  static INLINE Entry last() { return of(Key(~Key()), Place(~Place())); }

  INLINE Key key() const { return bits >> 8 * sizeof(Place); }
  INLINE Place place() const { return bits; }

  INLINE bool operator<(Entry other) const {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
    // Up to 62 bits order the same as a double. These GPUs compare those in one instruction of an
    // idle pipe, where integers take two of the pipe that sorting is bound by.
    if constexpr (sizeof(Bits) == 8 && sizeof(Key) + sizeof(Place) < 8) {
      return bit_cast<double>(bits) < bit_cast<double>(other.bits);
    }
#endif
    return bits < other.bits;
  }
};

// Its parts lie in 32-bit words, as padding would take registers and shuffles too.
template <typename Key, typename Place>
struct Entry<Key, Place, false> {
  template <typename T>
  struct Words {
    using Wide = BitsOfSize<(sizeof(T) <= 4 ? 4 : 8)>;
    Array<u32, sizeof(Wide) / 4> words;

    static INLINE Words of(Wide value) { return bit_cast<Words>(value); }
    INLINE Wide value() const { return bit_cast<Wide>(words); }
  };

  Words<Key> high;
  Words<Place> low;

  static INLINE Entry of(Key key, Place place) {
    return {Words<Key>::of(key), Words<Place>::of(place)};
  }
  static INLINE Entry last() { return of(Key(~Key()), Place(~Place())); }

  INLINE Key key() const { return high.value(); }
  INLINE Place place() const { return low.value(); }

  INLINE bool operator<(Entry other) const {
    return (key() < other.key()) | (key() == other.key()) & (low.value() < other.low.value());
  }
};

template <typename T>
INLINE T lesser(T first, T second) {
  return second < first ? second : first;
}

// The `Op` of a reduction to the least.
struct Least {
  template <typename T>
  static INLINE T identity() {
    return T::last();
  }
  template <typename T>
  static INLINE T combine(T earlier, T later) {
    return lesser(earlier, later);
  }
};

template <typename T>
INLINE void put_in_order(T& first, T& second) {
  const bool must_swap = second < first;
  const T was_first = first;
  first = must_swap ? second : first;
  second = must_swap ? was_first : second;
}
