// The four generators' kernels, with each word turned into a float before it is stored.
#include "../special/fits.cuh"
#include "counters.cu"
#include "noise.cuh"
#include "pcg64.cu"
#include "xoshiro256.cu"

// Assigning a word to it stores that word's float.
template <typename T, bool IS_NORMAL>
struct Variate {
  using Bits = BitsOfSize<sizeof(T)>;

  T value;

  template <typename Word>
  INLINE void operator=(Word word) {
    const Bits bits = word >> 8 * (sizeof(Word) - sizeof(T));
    value = IS_NORMAL ? normal(bits) : uniform(bits);
  }

 private:
  // The normal quantile of the middle of a cell, of 2^32 or 2^53. It is found from the nearer tail,
  // which keeps its digits.
  static INLINE T normal(Bits bits) {
    constexpr int DROPPED = sizeof(T) == 4 ? 0 : 11;
    constexpr T CELL = sizeof(T) == 4 ? 0x1p-31 : 0x1p-52;
    constexpr Bits HALF = Bits(1) << (8 * sizeof(T) - 1 - DROPPED);
    const bool is_upper = bits >> (8 * sizeof(T) - 1);
    const Bits cell = (is_upper ? ~bits : bits) >> DROPPED;
    const T tail = (cell + T(0.5)) * CELL, x = ((HALF - cell) - T(0.5)) * CELL;
    const T w = -Math<>::log(tail * (2 - tail));
    const T ratio = w <= T(6.25) ? Fits<T>::erfinv_centre(w * T(0.32) - 1)
                                 : Fits<T>::erfinv_tail(Math<>::sqrt(w) / 2 - T(2.25));
    return T(1.41421356237309504880) * (is_upper ? x : -x) * ratio;
  }
};

// A counter-based generator whose blocks hold the bits of floats.
template <typename Generator, typename Float>
struct Variates : Generator {
  static INLINE auto block(typename Generator::Block counter, typename Generator::Key key) {
    const auto words = Generator::block(counter, key);
    return unrolled<4>([&](int i) {
      Float made;
      made = words[i];
      return bit_cast<typename Float::Bits>(made);
    });
  }
};
