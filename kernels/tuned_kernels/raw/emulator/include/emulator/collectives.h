// Barriers, and the functions that a warp's lanes call together.
#pragma once

namespace emulator {

inline unsigned thread_rank() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

inline unsigned lane() { return thread_rank() % 32; }

// The value of each lane that took part.
template <typename T>
struct Gathered {
  static_assert(sizeof(T) <= 128);
  unsigned members;
  union {
    T values[32];
  };

  Gathered(Collective kind, unsigned mask, const T& own) {
    members = emulator_gather(kind, mask, &own, sizeof(T), values);
  }

  template <typename Test>
  unsigned where(Test test) const {
    unsigned found = 0;
    for (int n = 0; n < 32; ++n) found |= unsigned(members >> n & 1 && test(values[n])) << n;
    return found;
  }

  // Of the lanes in `mask`, of which there must be one.
  template <typename Combine>
  T fold(Combine combine, unsigned mask = ~0u) const {
    mask &= members;
    T total = values[__builtin_ctz(mask)];
    while (mask &= mask - 1) total = combine(total, values[__builtin_ctz(mask)]);
    return total;
  }
};

// CUDA has no shuffle of a small integer, so one is promoted.
template <typename T>
using Shuffled = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, int, T>;

// `source` is a lane of the whole warp. One past this lane's `width` lanes gives its own value.
template <typename T>
T shuffle(unsigned mask, T value, long source, int width, bool may_look_back = false) {
  if (width < 1 || width > 32 || width & (width - 1)) {
    emulator_fail("shuffles with a width that is not a power of two up to 32");
  }
  const long first = lane() & -width;
  const bool is_inside = (source >= first || may_look_back) && source < first + width;
  const unsigned from = is_inside ? source : lane();
  const Gathered<T> all(Collective::shuffle, mask, value);
  if (!(all.members >> from & 1)) emulator_took_absent_lane(from);
  return all.values[from];
}

template <typename T>
unsigned matching(const Gathered<T>& all, T value) {
  using Bits = std::conditional_t<sizeof(T) == 8, long, int>;
  return all.where([&](T other) { return bits_as<Bits>(other) == bits_as<Bits>(value); });
}

}  // namespace emulator

inline void __syncthreads() { emulator_barrier(false); }
inline int __syncthreads_count(int vote) { return emulator_barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return emulator_barrier(vote).yes > 0; }
inline int __syncthreads_and(int vote) { return emulator_barrier(vote).no == 0; }

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::Gathered<char>(emulator::Collective::sync, mask, 0);
}

inline unsigned __activemask() { return emulator_active_lanes(); }

template <typename T, typename S = emulator::Shuffled<T>>
S __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const long lane = (emulator::lane() & -width) | (source & (width - 1));
  return emulator::shuffle<S>(mask, value, lane, width);
}

// The hardware reads five bits of a distance.
template <typename T, typename S = emulator::Shuffled<T>>
S __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  return emulator::shuffle<S>(mask, value, long(emulator::lane()) - distance % 32, width);
}

template <typename T, typename S = emulator::Shuffled<T>>
S __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  return emulator::shuffle<S>(mask, value, emulator::lane() + distance % 32, width);
}

template <typename T, typename S = emulator::Shuffled<T>>
S __shfl_xor_sync(unsigned mask, T value, unsigned flipped, int width = 32) {
  return emulator::shuffle<S>(mask, value, emulator::lane() ^ flipped % 32, width, true);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const emulator::Gathered<int> all(emulator::Collective::vote, mask, vote);
  return all.where([](int each) { return each; });
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline int __uni_sync(unsigned mask, int vote) {
  return __any_sync(mask, vote) == __all_sync(mask, vote);
}

template <typename T, typename S = emulator::Shuffled<T>>
unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::matching<S>({emulator::Collective::match, mask, value}, value);
}

template <typename T, typename S = emulator::Shuffled<T>>
unsigned __match_all_sync(unsigned mask, T value, int* are_equal) {
  const emulator::Gathered<S> all(emulator::Collective::match, mask, value);
  *are_equal = emulator::matching<S>(all, value) == all.members;
  return *are_equal ? mask : 0;
}

#define REDUCTION(NAME, T, RESULT)                                              \
  inline T __reduce_##NAME##_sync(unsigned mask, T value) {                     \
    const emulator::Gathered<T> all(emulator::Collective::reduce, mask, value); \
    return all.fold([](T a, T b) { return RESULT; });                           \
  }
REDUCTION(add, int, a + b)
REDUCTION(add, unsigned, a + b)
REDUCTION(min, int, min(a, b))
REDUCTION(min, unsigned, min(a, b))
REDUCTION(max, int, max(a, b))
REDUCTION(max, unsigned, max(a, b))
REDUCTION(and, unsigned, (a & b))
REDUCTION(or, unsigned, a | b)
REDUCTION(xor, unsigned, a ^ b)
#undef REDUCTION
