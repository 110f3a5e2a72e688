// The words of PCG64 (O'Neill, 2014), with the XSL RR output function as in NumPy. Its state is an
// affine recurrence, so any number of steps is one multiply and one add. A thread jumps to its
// first word, and then leaps a block of threads at a time, which keeps the stores coalesced.
#include "base.cuh"

struct Wide {
  u64 low, high;

  INLINE Wide operator+(Wide other) const {
    const u64 sum = low + other.low;
    return {sum, high + other.high + (sum < low)};
  }
  INLINE Wide operator*(Wide other) const {
    return {low * other.low, __umul64hi(low, other.low) + low * other.high + high * other.low};
  }
};

struct Affine {
  Wide factor, increment;

  INLINE Wide operator()(Wide state) const { return state * factor + increment; }
  INLINE Affine twice() const { return {factor * factor, (*this)(increment)}; }
};

// A block's threads are a power of two.
template <typename Bits>
__global__ void __launch_bounds__(256)
    leap_pcg64(Bits* out, u64 count, u32 rounds, Wide state, Wide increment) {
  u64 number = u64(blockIdx.x) * blockDim.x * rounds + threadIdx.x;
  if (number >= count) return;
  Affine jump = {{0x4385DF649FCCF645, 0x2360ED051FC65DA4}, increment}, leap = jump;
  // A word is made from the state after its step.
  for (u64 bit = 1; bit <= number + 1 || bit <= blockDim.x; bit *= 2, jump = jump.twice()) {
    if ((number + 1) & bit) state = jump(state);
    if (bit == blockDim.x) leap = jump;
  }
  for (; rounds && number < count; --rounds, number += blockDim.x, state = leap(state)) {
    const u64 folded = state.high ^ state.low, distance = state.high >> 58;
    out[number] = folded >> distance | folded << (-distance & 63);
  }
}
