// GELU in float32, in half the instructions of `erfc`, with which it would not keep up with memory.
#pragma once

#include "math.cuh"

template <typename Base>
struct Normal {
  template <typename T>
  static INLINE T gelu(T x) {
    if constexpr (same_type<Base, Math<false>> && same_type<T, float>) {
      const float tail = tail_beyond(Base::abs(x));
      return x * (x < 0 ? tail : 1 - tail);
    } else {
      return Base::gelu(x);
    }
  }

 private:
  // P(Z > t) = exp(-t^2 / 2) q(u). The polynomial q is a minimax fit with a relative error of 7e-8
  // for t up to 14.5, beyond which the result underflows.
  static INLINE float tail_beyond(float t) {
    constexpr float HALF_LOG2_E = 0.72134752f;
    const float u = 1 / (1 + 0.25f * t);
    const float high = -0.199217394f + u * (0.290472418f + u * (-0.150111884f + u * 0.0251750629f));
    const float middle = 0.103218213f + u * (0.034940362f + u * (0.197137117f + u * high));
    const float q = u * (0.0997928381f + u * (0.0985932276f + u * middle));
    return q * Base::exp2(t * t * -HALF_LOG2_E);
  }
};
