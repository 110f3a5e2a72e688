// QR's method: Householder's reflectors, a panel at a time. Its functions are `Elimination`'s.
//
// A panel's reflectors multiply to 1 - V S⁻¹ Vᴴ, where S is the upper triangle of Vᴴ V with 1 / tau
// on its diagonal. The notes are S by columns, but with tau itself, which may be zero.
#pragma once

#include "panels.cuh"

template <typename T>
struct Reflection {
  using Element = T;
  using Note = T;
  static constexpr int NOTES = PANEL;

  template <typename Found>
  static INLINE void factor(const Panel<T, Note>& panel, Found found) {
    __shared__ T overlaps[PANEL];
    const Dense<T> a = panel.columns, notes = {panel.notes, PANEL};
    for (i32 p = 0; p < panel.count(); ++p) {
      const i32 diagonal = panel.first + p, own = diagonal + threadIdx.x, height = panel.height;
      const T top = a(diagonal, p);
      Real<T> largest = 0, tail = 0;
      for (i32 i = own; i < height; i += blockDim.x) largest = M::maximum(largest, extent(a(i, p)));
      const Real<T> scale = unit_scale(across_block<Largest>(largest, height - diagonal));
      for (i32 i = own; i < height; i += blockDim.x) {
        if (i > diagonal) tail += squared(a(i, p) * scale);
      }
      const Reflector<T> reflector(top, across_block<Sum>(tail, height - diagonal), scale);
      for (i32 i = own; i < height; i += blockDim.x) {
        a(i, p) = i == diagonal ? reflector.beta : reflector.direction(a(i, p));
      }
      __syncthreads();

      const auto direction = [&](i32 i, int) { return directions(panel)(i, p); };
      inner_products<1>(panel.count(), diagonal, height, a, direction, [&](i32 w, int, T sum) {
        notes(w, p) = w < p ? sum : w == p ? reflector.tau : T{};
        overlaps[w] = M::conjugate(reflector.tau * sum);
        if (w == p) found(p, reflector.beta);
      });
      __syncthreads();
      for (i32 i = own; i < height; i += blockDim.x) {
        const T factor = direction(i, 0);
        const auto old = unrolled<PANEL>([&](int w) { return w > p ? a(i, w) : T{}; });
#pragma unroll
        for (int w = 1; w < PANEL; ++w) {
          if (w > p && w < panel.count()) a(i, w) = old[w] - factor * overlaps[w];
        }
      }
      __syncthreads();
    }
  }

  template <int W>
  static INLINE void apply(const Panel<T, Note>& panel, Dense<T> strip, Head<T, W>& head) {
    reflect<false>(panel, strip, head);
  }

  template <int W>
  static INLINE void apply_adjoint(const Panel<T, Note>& panel, Dense<T> strip, Head<T, W>& head) {
    reflect<true>(panel, strip, head);
  }

 private:
  // V, whose ones and zeros are not stored: R is in their place.
  static INLINE auto directions(const Panel<T, Note>& panel) {
    return [columns = panel.columns, first = panel.first](i32 i, i32 p) {
      const T stored = columns(i, p);
      return i > first + p ? stored : convert<T>(int(i == first + p));
    };
  }

  template <bool IS_ADJOINT, int W>
  static INLINE void reflect(const Panel<T, Note>& panel, Dense<T> strip, Head<T, W>& head) {
    const Dense<T> notes = {panel.notes, PANEL};
    inner_products<W>(panel.count(), panel.first, panel.height, directions(panel), strip,
                      [&](i32 p, int w, T sum) { head.rows[p][w] = sum; });
    head.template solve<IS_ADJOINT, Diagonal::reciprocals>(panel.count(), [&](i32 p, i32 q) {
      return IS_ADJOINT ? notes(p, q) : M::conjugate(notes(q, p));
    });
    head.update(strip, panel.first, panel.height, panel.count(), directions(panel));
  }
};
