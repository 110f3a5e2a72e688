// What the two passes of a covariance share. The input is a matrix with a row for each variable and
// a column for each observation.
#pragma once

#include "collectives.cuh"
#include "rows.cuh"

struct Sizes {
  u64 variables, observations;
  // A block takes `per_split` observations, and its lanes run along the variables or the
  // observations.
  u64 splits, per_split, along_variables;

  INLINE u64 end_of(u64 split) const {
    const u64 end = (split + 1) * per_split;
    return end < observations ? end : observations;
  }
};

template <typename Frequencies, typename Importances>
struct Weights {
  Frequencies frequencies;
  Importances importances;

  INLINE double frequency(u64 observation) const { return read(frequencies, observation); }
  INLINE double importance(u64 observation) const { return read(importances, observation); }
  INLINE double of(u64 observation) const {
    return frequency(observation) * importance(observation);
  }

 private:
  template <typename Vector>
  static INLINE double read(const Vector& vector, u64 observation) {
    if constexpr (is_given<Vector>) {
      return convert<double>(vector.read({observation}));
    } else {
      return 1;
    }
  }
};

// `change` applied to a real number, or to both parts of a complex one.
template <typename T, typename Change>
INLINE T by_parts(T value, Change change) {
  if constexpr (is_complex<T>) {
    return {change(value.re), change(value.im)};
  } else {
    return change(value);
  }
}

template <typename T>
INLINE T scaled(T value, double factor) {
  return by_parts(value, [&](auto part) { return part * decltype(part)(factor); });
}

template <typename T>
INLINE T divided(T value, double divisor) {
  return by_parts(value, [&](double part) { return part / divisor; });
}
