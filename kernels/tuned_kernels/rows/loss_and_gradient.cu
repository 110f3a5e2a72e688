// Each row's cross entropy and its gradient, from one read of the logits, which it may overwrite.
//
// It is a formula for the kernel of `cross_entropy.cu`. Every loss has the gradient 1, so the
// losses take the place of `grad`.
#include "cross_entropy.cu"

template <bool ROUGH>
struct LossAndGradient {
  template <typename Row>
  static INLINE void apply(const Row& row, const Classes& classes) {
    using T = typename Row::T;
    const auto& tensors = row.tensors;
    const auto& losses = tensors.grad;
    const i64 target = *tensors.target.data;
    const bool counts = classes.count(target, row.is_led_here);
    if (row.is_led_here && !counts) store_if_given(losses, T(0));

    Exponentials<T, ROUGH> powers(row);
#if __CUDA_ARCH__ >= 1000
    // This compiler would keep each power from the sum, and spill them, rather than find it again.
    if constexpr (same_type<T, float>) asm volatile("" : "+f"(powers.top));
#endif
    const T share = 1 / powers.sum;
    T chosen = 0;
    bool has_target = false;  // Only its own thread may read a logit, as that one overwrites it.
    row.finish([&](const auto& window, auto column, const auto&, const auto& x) {
      constexpr int PACK = sizeof(x) / sizeof(T);
      auto slopes = unrolled<PACK>([&](int i) { return powers.of(x[i]) * share; });
      const auto ahead = decltype(column)(target) - column;
      if (__builtin_expect(ahead < PACK, false)) {
        has_target = true;
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
          if (ahead == i) chosen = x[i], slopes[i] = fma(powers.of(x[i]), share, T(-1));
        }
      }
      window.write_each(tensors.out, column, [&](int i) { return counts ? slopes[i] : 0; });
    });
    if (counts && has_target) {
      store_if_given(losses, Math<>::log(powers.sum) + (powers.top - chosen));
    }
  }
};
