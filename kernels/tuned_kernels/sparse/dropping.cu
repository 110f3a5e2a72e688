// Marks the values whose magnitude is above a threshold, and NaN.
#include "math.cuh"
#include "matrix.cuh"

// As in torch's comparisons, the threshold is rounded to a float's own precision.
template <typename T>
INLINE bool is_small(T value, double threshold) {
  if constexpr (is_complex<T>) {
    return is_small(Math<>::abs(value), threshold);
  } else if constexpr (is_small_float<T>) {
    return is_small(convert<float>(value), convert<float>(convert<T>(float(threshold))));
  } else if constexpr (is_float<T>) {
    return Math<>::abs(value) <= T(threshold);
  } else {
    const i64 whole = convert<i64>(value);
    return threshold >= 0x1p63 || (whole < 0 ? -u64(whole) : u64(whole)) <= u64(threshold);
  }
}

template <typename Values, typename Threshold, typename Marks>
__global__ void mark_large(Values values, i64 count, i64 columns, Threshold threshold,
                           Marks marks) {
  const u64 i = thread_number();
  if (i >= count) return;
  const Array<u64, 2> place = {i / columns, i % columns};
  *marks.address(place) = {!is_small(values.read(place), threshold)};
}
