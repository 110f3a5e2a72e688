// The operands of an elementwise kernel. Each can be read by the element or by the pack, a run of
// elements along dimension 0, and decodes what it read into the type that the formula takes.
#pragma once

#include "layout.cuh"
#include "packs.cuh"
// For the formulas of gradients.
#include "derivatives.cuh"

// How a pack of an input lies in memory, given that the output's pack is aligned.
enum class Access { aligned, shifted, broadcast, stepped, transposed };

// As in PyTorch, a value is rounded to the promoted dtype before it is widened for arithmetic.
template <typename View, typename Promoted, typename Computed, Access ACCESS_>
struct Input {
  using Element = typename View::Element;
  static constexpr Access ACCESS = ACCESS_;

  View view;

  INLINE Element element(const typename View::Position& position) const {
    return *view.address(position);
  }

  // A transposed input's pack runs along dimension 1 instead.
  template <int PACK>
  INLINE Array<Element, PACK> pack(const typename View::Position& position) const {
    const Element* first = view.address(position);
    if constexpr (ACCESS == Access::aligned || ACCESS == Access::transposed) {
      return load_pack<PACK>(first);
    } else if constexpr (ACCESS == Access::shifted) {
      return load_shifted_pack<PACK>(first);
    } else {
      Array<Element, PACK> pack;
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        pack[i] = first[ACCESS == Access::broadcast ? 0 : i * view.strides[0]];
      }
      return pack;
    }
  }

  static INLINE Computed decode(Element element) {
    return convert<Computed>(convert<Promoted>(View::resolve(element)));
  }
};

// A Python number, passed by value.
template <typename Passed, typename Promoted, typename Computed>
struct Scalar {
  using Element = Computed;
  static constexpr Access ACCESS = Access::broadcast;

  Passed value;

  template <typename Position>
  INLINE Element element(const Position&) const {
    return convert<Computed>(convert<Promoted>(value));
  }

  template <int PACK, typename Position>
  INLINE Array<Element, PACK> pack(const Position& position) const {
    Array<Element, PACK> pack;
#pragma unroll
    for (int i = 0; i < PACK; ++i) pack[i] = element(position);
    return pack;
  }

  static INLINE Computed decode(Element element) { return element; }
};

// The formula's value is rounded to the result's dtype, and then to that of `out=`.
template <typename View, typename Result>
struct Output {
  using Element = typename View::Element;

  View view;

  template <typename Value>
  static INLINE Element encode(Value value) {
    return View::resolve(convert<Element>(convert<Result>(value)));
  }

  template <int PACK>
  INLINE void store(const typename View::Position& position,
                    const Array<Element, PACK>& results) const {
    store_pack(view.address(position), results);
  }

  INLINE void store(const typename View::Position& position, Element result) const {
    *view.address(position) = result;
  }
};

template <typename T>
struct Both {
  T first, second;
};

// For a formula that returns `Both`. The second output has the first's strides and alignment.
template <typename View, typename Result>
struct TwoOutputs {
  using Element = typename View::Element;
  using One = Output<View, Result>;

  View view;
  Element* second_data;

  template <typename Value>
  static INLINE Both<Element> encode(Both<Value> values) {
    return {One::encode(values.first), One::encode(values.second)};
  }

  template <int PACK>
  INLINE void store(const typename View::Position& position,
                    const Array<Both<Element>, PACK>& results) const {
    One{view}.store(position, unrolled<PACK>([&](int i) { return results[i].first; }));
    second().store(position, unrolled<PACK>([&](int i) { return results[i].second; }));
  }

  INLINE void store(const typename View::Position& position, Both<Element> results) const {
    One{view}.store(position, results.first);
    second().store(position, results.second);
  }

 private:
  INLINE One second() const {
    One output = {view};
    output.view.data = second_data;
    return output;
  }
};

// The formula, from stored elements to a stored element.
template <typename Formula, typename Out, typename... In>
struct Map {
  static INLINE auto element(typename In::Element... elements) {
    return Out::encode(Formula::apply(In::decode(elements)...));
  }

  template <int PACK>
  static INLINE auto pack(const Array<typename In::Element, PACK>&... packs) {
    Array<decltype(element(packs[0]...)), PACK> results;
#pragma unroll
    for (int i = 0; i < PACK; ++i) results[i] = element(packs[i]...);
    return results;
  }
};
