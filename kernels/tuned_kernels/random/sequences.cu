// Points of a low-discrepancy sequence, one to a row. Threads cover SPAN points as they lie in
// memory, so stores are coalesced in any number of dimensions. Each thread keeps its dimension, and
// moves on by SPAN points `rounds` times.
#include "layout.cuh"

constexpr u32 SPAN = 32;

// The xor of the direction numbers that the index's Gray code picks. Between a thread's points the
// code changes in two bits, so each costs two loads. `table` has a row for each bit.
struct Sobol {
  const u32* table;
  u32 row_length, code = 0, bits = 0;

  template <typename T>
  INLINE T at(u32 index) {
    const u32 next = index ^ index >> 1;
    for (u32 changed = code ^ next; changed; changed &= changed - 1) {
      bits ^= table[(__ffs(changed) - 1) * row_length];
    }
    code = next;
    // A float is rounded down, and so stays in its stratum and below 1.
    const int dropped = sizeof(T) == 4 && bits >> 24 ? 8 - __clz(bits) : 0;
    return T(bits >> dropped << dropped) * T(0x1p-30);
  }
};

// The index's digits in the dimension's prime base, mirrored about the point.
struct Halton {
  u32 base;
  u64 reciprocal;

  INLINE Halton(const u32* primes, u32) : base(*primes), reciprocal(~0ull / base + 1) {}

  template <typename T>
  INLINE T at(u32 index) const {
    u64 mirrored = 0, scale = 1;  // Both are exact in a double.
    while (index) {
      const u32 rest = __umul64hi(index, reciprocal);
      mirrored = mirrored * base + (index - rest * base);
      scale *= base;
      index = rest;
    }
    const T value = double(mirrored) / double(scale);
    return value < 1 ? value : T(1 - 0x1p-24);
  }
};

template <typename Sequence, typename T>
__global__ void __launch_bounds__(256)
    list_points(T* out, u64 points, u32 rounds, Divisor<u64> dims, u64 skip, const u32* table,
                u32 row_length) {
  const u64 flat = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 line = dims.divide(flat), dim = flat - line * dims.value;
  Sequence sequence{table + dim, row_length};
  u64 point = line / SPAN * SPAN * rounds + line % SPAN;
  for (; rounds && point < points; --rounds, point += SPAN) {
    out[point * dims.value + dim] = sequence.template at<T>(skip + point);
  }
}
