// Elements as keys: unsigned integers that order as PyTorch orders the elements. Both zeros have
// one key, and every NaN has the highest. Every kernel here looks for the least keys.
#pragma once

#include "bits.cuh"
#include "rows.cuh"

template <typename Element>
struct Order {
  using Key = BitsOfSize<sizeof(Element)>;

  static constexpr bool IS_FLOAT = is_float<Element> || is_small_float<Element>;
  static constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1), HIGHEST = Key(~Key());

  static INLINE Key encode(Element element) {
    if constexpr (same_type<Element, Bool>) {
      return element.bits != 0;
    } else if constexpr (IS_FLOAT) {
      const Key bits = canonical(element);
      return bits ^ (sign_mask(bits) | SIGN);
    } else {
      return Key(element) ^ integer_sign();
    }
  }

  static INLINE Element decode(Key key) {
    return bit_cast<Element>(Key(key ^ (IS_FLOAT ? Key(~sign_mask(key)) | SIGN : integer_sign())));
  }

  static INLINE bool is_nan(Key key) { return IS_FLOAT && key == HIGHEST; }

  // Whether elements with different bits have this key.
  static INLINE bool is_shared(Key key) { return IS_FLOAT && (key == SIGN || key == HIGHEST); }

 private:
  static INLINE Key sign_mask(Key bits) { return -Key(bits >> (8 * sizeof(Key) - 1)); }

  static INLINE Key integer_sign() {
    return same_type<Element, Key> || same_type<Element, Bool> ? 0 : SIGN;
  }

  static INLINE Key canonical(Element element) {
#ifdef __CUDA_ARCH__
    // The sum has no negative zero, and a GPU gives every float NaN the bits 0x7fffffff.
    if constexpr (same_type<Element, float> || same_type<Element, BFloat16>) {
      return bit_cast<u32>(__fadd_rn(convert<float>(element), 0)) >> (32 - 8 * sizeof(Key));
    }
#endif
    Key infinity;
    if constexpr (is_small_float<Element>) {
      infinity = Element::LIMIT;
    } else {
      infinity = SIGN - (Key(1) << (sizeof(Key) == 4 ? 23 : 52));
    }
    const Key bits = bit_cast<Key>(element), magnitude = bits & (SIGN - 1);
    return magnitude > infinity ? SIGN - 1 : magnitude ? bits : 0;
  }
};

// The rows of an input. A `place` counts along a row.
template <typename In, typename Across, typename Along>
struct Keys {
  using Offset = typename Across::Offset;
  using Element = typename In::Element;
  using Key = typename Order<Element>::Key;

  struct Row {
    using Offset = typename Keys::Offset;
    using Code = Order<Element>;

    typename Across::Position position;
    typename In::Row elements;
    Along along;
    Key flip;

    INLINE Element read(Offset place) const { return elements.read(along.unravel(place)); }
    INLINE Key key(Offset place) const { return Code::encode(read(place)) ^ flip; }
    // What the caller calls this place.
    INLINE Offset index(Offset place) const { return place; }

    // The element at `place`, whose key is known. Only a zero or a NaN must be read again.
    INLINE Element value(Key key, Offset place) const {
      return Code::is_shared(key ^ flip) ? read(place) : Code::decode(key ^ flip);
    }
  };

  In input;
  Across across;
  Along along;
  u32 is_descending;

  INLINE Offset rows() const { return across.count; }
  INLINE Offset width() const { return along.count; }

  INLINE Row row(Offset number) const {
    const auto position = across.unravel(number);
    return {position, input.row(position), along, Key(-Key(is_descending))};
  }
};

// The elements of `All` at `count` places of each row, which `picks` lists row by row.
template <typename All>
struct Picked {
  using Offset = typename All::Offset;
  using Element = typename All::Element;
  using Key = typename All::Key;

  struct Row : All::Row {
    const Offset* picks;

    INLINE Key key(Offset place) const { return All::Row::key(picks[place]); }
    INLINE Offset index(Offset place) const { return picks[place]; }
    INLINE Element value(Key key, Offset place) const { return All::Row::value(key, picks[place]); }
  };

  All all;
  const Offset* picks;
  Offset count;

  INLINE Offset rows() const { return all.rows(); }
  INLINE Offset width() const { return count; }
  INLINE Row row(Offset number) const { return {all.row(number), picks + u64(number) * count}; }
};
