// The rules that values come from: tensors, constants and ramps. `rules.py` builds them.
//
// Every rule has
//   Value                            a Word of the output's element size;
//   Value element(position)          what belongs at a position of the output;
//   bool pack(position, Pack& pack)  the 16 bytes from there along dimension 0, if it can get them
//                                    more cheaply than by elements.
// Where a rule takes a `shift`, that is added to the index that the position gives.
#pragma once

#include "bounds.cuh"
#include "layout.cuh"
#include "packs.cuh"

using Pack = Word<16>;

template <typename Value>
constexpr int PER_PACK = sizeof(Pack) / sizeof(Value);

template <typename Offset>
INLINE auto as_signed(Offset number) {
  if constexpr (sizeof(Offset) == 4) {
    return i32(number);
  } else {
    return i64(number);
  }
}

// A linear function of position. Offsets, coordinates and distances from a diagonal are all such
// functions, and stay so when dimensions are reordered or merged. Negative numbers wrap round.
template <typename Offset_, int RANK>
struct Linear {
  using Offset = Offset_;
  using Position = Array<Offset, RANK>;

  Offset base, weights[RANK];

  INLINE Offset operator()(const Position& position) const {
    Offset sum = base;
#pragma unroll
    for (int d = 0; d < RANK; ++d) sum += position[d] * weights[d];
    return sum;
  }

  // How much it grows from the first element of a pack to the last.
  template <typename Value>
  INLINE Offset across_pack() const {
    return weights[0] * (PER_PACK<Value> - 1);
  }
};

// A tensor's memory, whose elements are converted to `To` as they are read.
template <typename Stored, typename To, bool CONJ, bool NEG>
struct Memory {
  using Value = Word<sizeof(To)>;
  static constexpr bool IS_VERBATIM = same_type<Stored, Value>;

  const Stored* data;

  template <typename Offset>
  INLINE Value operator[](Offset offset) const {
    return bit_cast<Value>(convert<To>(Tensor<Stored, u32, 1, CONJ, NEG>::resolve(data[offset])));
  }
};

// The base of a rule that has no quicker way to a pack.
template <typename Value_>
struct ByElements {
  using Value = Value_;

  template <typename Position>
  INLINE bool pack(const Position&, Pack&, u64 = 0) const {
    return false;
  }
};

// A view of a tensor, whose elements lie within `span` of its first. Strides may be negative.
template <typename Data, typename Form>
struct Strided {
  using Value = typename Data::Value;
  using Offset = typename Form::Offset;
  using Position = typename Form::Position;

  Data memory;
  Form offset;
  Offset span;

  INLINE Value element(const Position& position, Offset shift = 0) const {
    return memory[Offset(offset(position) + shift)];
  }

  INLINE bool pack(const Position& position, Pack& pack, Offset shift = 0) const {
    if constexpr (Data::IS_VERBATIM) {
      constexpr int N = PER_PACK<Value>;
      const bool is_reversed = offset.weights[0] == Offset(-1);
      if (offset.weights[0] != 1 && !is_reversed) return false;
      const Offset lowest = offset(position) + shift - (is_reversed ? N - 1 : 0);
      const Value* from = memory.data + lowest;
      if (reinterpret_cast<u64>(from) % sizeof(Pack) == 0) {
        pack = *reinterpret_cast<const Pack*>(from);
      } else if (lowest >= N && lowest + 2 * N <= span) {
        pack = bit_cast<Pack>(load_shifted_pack<N>(from));
      } else {
        return false;
      }
      if (is_reversed) {
        const auto values = bit_cast<Array<Value, N>>(pack);
        pack = bit_cast<Pack>(unrolled<N>([&](int i) { return values[N - 1 - i]; }));
      }
    }
    return Data::IS_VERBATIM;
  }
};

// `tensor.flatten()[index]`, for a tensor whose strides allow no such view.
template <typename Data, typename Form, typename Dims, typename InnerForm>
struct Flattened : ByElements<typename Data::Value> {
  Data memory;
  Form index;
  Dims shape;
  InnerForm offset;

  INLINE auto element(const typename Form::Position& position,
                      typename Form::Offset shift = 0) const {
    return memory[offset(shape.unravel(index(position) + shift))];
  }
};

template <typename To, typename Number>
struct Constant {
  using Value = Word<sizeof(To)>;

  Number number;

  template <typename Position>
  INLINE Value element(const Position&) const {
    return bit_cast<Value>(convert<To>(number));
  }

  template <typename Position>
  INLINE bool pack(const Position& position, Pack& pack) const {
    pack = bit_cast<Pack>(unrolled<PER_PACK<Value>>([&](int) { return element(position); }));
    return true;
  }
};

// start + step * index, worked out in the type of those two. The index may be negative.
template <typename To, typename Numbers, typename Form>
struct Ramp : ByElements<Word<sizeof(To)>> {
  Numbers start_and_step;
  Form index;

  INLINE auto element(const typename Form::Position& position,
                      typename Form::Offset shift = 0) const {
    auto start = start_and_step[0], step = start_and_step[1];
    const auto steps = convert<decltype(step)>(as_signed(index(position) + shift));
    return bit_cast<Word<sizeof(To)>>(convert<To>(start + step * steps));
  }
};

// 1 where `column` is the row's label, and 0 elsewhere.
template <typename Form, typename Labels, typename Classes>
struct OneHot : ByElements<Word<8>> {
  Form column;
  Labels labels;
  Classes classes;

  INLINE auto element(const typename Form::Position& position) const {
    const i64 label = bit_cast<i64>(labels.element(position)), own = column(position);
    if (own == 0 && !classes.contain(label)) classes.report(label);
    return bit_cast<Word<8>>(i64(label == own));
  }
};
