// The dense steps that a block takes on a strip of W columns, in the factorisation and in solves.
#pragma once

#include "fronts.cuh"

// Up to PANEL eliminated columns of a front, whose diagonal is in the rows `first` to `end`.
template <typename T, typename Note>
struct Panel {
  Dense<T> columns;
  Note* notes;  // What the method keeps beside them.
  i32 first, end, height;

  INLINE i32 count() const { return end - first; }
};

// `strip(i, w) -= Σ left(i, q) * right(q, w)`, in the rows `begin` to `end`. A thread has a row.
template <int W, typename T, typename Left, typename Right>
INLINE void subtract_product(Dense<T> strip, i32 begin, i32 end, i32 depth, Left left,
                             Right right) {
  constexpr int IN_FLIGHT = W * sizeof(T) > 128 ? 2 : W * sizeof(T) > 32 ? 4 : 8;
  for (i32 i = begin + threadIdx.x; i < end; i += blockDim.x) {
    auto sums = unrolled<W>([&](int w) { return strip(i, w); });
#pragma unroll IN_FLIGHT
    for (i32 q = 0; q < depth; ++q) {
      const T factor = left(i, q);
#pragma unroll
      for (int w = 0; w < W; ++w) sums[w] = sums[w] - factor * right(q, w);
    }
#pragma unroll
    for (int w = 0; w < W; ++w) strip(i, w) = sums[w];
  }
}

// Calls `found(p, w, Σ conj(left(i, p)) * right(i, w))` for each p below `count`. A warp has a p.
template <int W, typename Left, typename Right, typename Found>
INLINE void inner_products(i32 count, i32 begin, i32 end, Left left, Right right, Found found) {
  using T = decltype(M::conjugate(left(0, 0)));
  constexpr int IN_FLIGHT = W > 4 ? 1 : 4;
  for (i32 p = warp_id(); p < count; p += blockDim.x / WARP) {
    Array<T, W> sums = {};
#pragma unroll IN_FLIGHT
    for (i32 i = begin + lane_id(); i < end; i += WARP) {
      const T factor = M::conjugate(left(i, p));
#pragma unroll
      for (int w = 0; w < W; ++w) sums[w] = sums[w] + factor * right(i, w);
    }
#pragma unroll
    for (int w = 0; w < W; ++w) {
      const T total = warp_reduce<Sum>(sums[w]);
      if (lane_id() == 0) found(p, w, total);
    }
  }
}

// Every thread gets the total. A barrier must stand between two calls with the same `Op`.
template <typename Op, typename T>
INLINE T across_block(T own, i32 busy_threads) {
  __shared__ T totals[MOST_THREADS / WARP];
  const u32 warps = ceil_div(smaller<i32>(busy_threads, blockDim.x), WARP);
  if (warp_id() < warps) {
    own = warp_reduce<Op>(own);
    if (lane_id() == 0) totals[warp_id()] = own;
  }
  __syncthreads();
  T total = totals[0];
  for (u32 warp = 1; warp < warps; ++warp) total = Op::combine(total, totals[warp]);
  return total;
}

enum class Diagonal { ones, divisors, reciprocals };

// The rows of a strip that lie beside a panel's diagonal, in shared memory.
template <typename T, int W>
struct alignas(16) Head {
  T rows[PANEL][W], displaced[PANEL][W], triangle[PANEL][PANEL + 1];

  template <typename Visit>
  static INLINE void for_each(i32 count, Visit visit) {
    for (i32 at = threadIdx.x; at < PANEL * W; at += blockDim.x) {
      if (at % PANEL < count) visit(at % PANEL, at / PANEL);
    }
  }

  // Divides `rows` by the triangle of `element(p, q)`. A barrier stands before and after that.
  template <bool IS_UPPER, Diagonal DIAGONAL, typename Element>
  INLINE void solve(i32 count, Element element) {
    for (i32 at = threadIdx.x; at < PANEL * count; at += blockDim.x) {
      const i32 p = at % PANEL, q = at / PANEL;
      if (p < count && (IS_UPPER ? p <= q : p >= q)) triangle[p][q] = element(p, q);
    }
    __syncthreads();
    for (i32 turn = 0, w = threadIdx.x; w < W && turn < count; ++turn) {
      const i32 p = IS_UPPER ? count - 1 - turn : turn, begin = IS_UPPER ? p + 1 : 0;
      T rest = rows[p][w];
      for (i32 q = begin; q < begin + turn; ++q) rest = rest - triangle[p][q] * rows[q][w];
      if constexpr (DIAGONAL == Diagonal::divisors) rest = M::divide(rest, triangle[p][p]);
      if constexpr (DIAGONAL == Diagonal::reciprocals) rest = rest * triangle[p][p];
      rows[p][w] = rest;
    }
    __syncthreads();
  }

  // Takes `left` times `rows` from the strip, and ends with a barrier.
  template <typename Left>
  INLINE void update(Dense<T> strip, i32 begin, i32 end, i32 count, Left left) const {
    subtract_product<W>(strip, begin, end, count, left, [&](i32 q, int w) { return rows[q][w]; });
    __syncthreads();
  }
};

// The results of a factorisation by `Method`, which is `Elimination` or `Reflection`.
template <typename Method_>
struct Factors {
  using Method = Method_;
  using T = typename Method::Element;
  using Note = typename Method::Note;

  T* stored;
  Note* notes;

  INLINE Panel<T, Note> panel(const Front& front, i32 number) const {
    const i32 first = number * PANEL, end = smaller<i32>(first + PANEL, front.steps);
    return {Stored<T>(stored, front).panels.from_column(first),
            notes + (front.first_step + first) * Method::NOTES, first, end, i32(front.height)};
  }
};
