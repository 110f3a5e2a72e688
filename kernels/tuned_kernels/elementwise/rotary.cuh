// Operands for a rotation of part of a row, or of neighbours. Each element of the result is
// x * cos + partner * sin, and these find the last three. The file follows `operands.cuh`.

// Which element of its tensor an operand is, for a column of the result.
enum class Pick {
  own,
  partner,
  pair,  // Of a table with one entry for each pair.
};
// What an operand is past the turned columns, where x * 1 + -0 * 0 leaves every x as it is. That
// of `x` also has a sign: it is negated in the first or in the second of a pair.
enum class Part { cos, sin, x_negated_first, x_negated_second };

// There are `pairs` pairs, of NEIGHBOURS or else of elements that lie `pairs` apart. If ALIGNED, a
// pack of columns is a pack of the tensor, and lies wholly within one half or wholly past both.
template <typename In, Part PART, Pick PICK, bool NEIGHBOURS, bool ALIGNED, typename Offset>
struct Turned {
  using Element = decltype(In::decode({}));
  static constexpr Access ACCESS = Access::stepped;

  In in;
  Offset pairs;

  template <typename Position>
  INLINE Element element(Position position) const {
    const Offset column = position[0];
    position[0] = source(column);
    return value(in.element(position), column, is_second(column));
  }

  template <int PACK, typename Position>
  INLINE Array<Element, PACK> pack(Position position) const {
    const Offset column = position[0];
    if constexpr (ALIGNED && PACK > 1) {
      constexpr bool SWAPS = NEIGHBOURS && PICK == Pick::partner;
      constexpr int USES = NEIGHBOURS && PICK == Pick::pair ? 2 : 1;
      position[0] = source(column + SWAPS);
      const auto stored = load_pack<PACK / USES>(in.view.address(position));
      return unrolled<PACK>([&](int i) {
        return value(stored[(i ^ SWAPS) / USES], column, NEIGHBOURS ? i % 2 : is_second(column));
      });
    } else {
      return unrolled<PACK>([&](int i) {
        position[0] = column + i;
        return element(position);
      });
    }
  }

  static INLINE Element decode(Element element) { return element; }

 private:
  INLINE bool is_second(Offset column) const { return NEIGHBOURS ? column % 2 : column >= pairs; }

  INLINE Offset source(Offset column) const {
    if (column >= 2 * pairs) return 0;
    if constexpr (PICK == Pick::own) return column;
    if constexpr (NEIGHBOURS) return PICK == Pick::pair ? column / 2 : column ^ 1;
    return column >= pairs ? column - pairs : PICK == Pick::pair ? column : column + pairs;
  }

  INLINE Element value(typename In::Element stored, Offset column, bool second) const {
    if (column >= 2 * pairs) return PART == Part::cos ? 1.0 : PART == Part::sin ? 0.0 : -0.0;
    const Element found = In::decode(stored);
    return PART == (second ? Part::x_negated_second : Part::x_negated_first) ? -found : found;
  }
};

struct turned_formula {
  template <typename T>
  static INLINE T apply(T x, T partner, T cos, T sin) {
    return x * cos + partner * sin;
  }
};
