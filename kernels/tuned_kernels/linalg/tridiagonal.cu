// What `banded.cu` computes, for three diagonals. A thread takes one right-hand side through the
// whole elimination, with the row that is left in its registers, so no step needs a barrier. Rows
// are read several at a time, ahead of the chain of divisions.
#include "failures.cuh"
#include "pivot_scale.cuh"
#include "pivoting.cuh"

// An equation: its coefficients from some column on, and its right-hand side.
template <typename T>
struct Equation {
  T first, second, third, side;
};

// `kept` has three numbers for each row and thread, and neighbouring threads' lie together.
template <typename T, int RANK>
__global__ void __launch_bounds__(256)
    tridiagonal(Span<RANK> span, Report<RANK> report, Batch<T, RANK> bands, Batch<T, RANK> bs,
                Batch<T, RANK> xs, T* kept) {
  constexpr int AHEAD = 32 / sizeof(T);
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, sides = xs.first.columns;
  if (!span.has(thread / sides)) return;
  const auto at = span[thread / sides];
  const auto band = bands[at], b = bs[at].from(0, thread % sides),
             x = xs[at].from(0, thread % sides);
  const int n = x.rows;
  const i64 threads = span.shape.count * sides;
  const Matrix<T> upper = {kept + thread, 3 * threads, threads, n, 3};

  Equation<T> left = {band.get(1, 0), n > 1 ? band.get(0, 1) : T{}, {}, b.get(0)};
  for (int top = 0; top < n; top += AHEAD) {
    const auto rows = unrolled<AHEAD>([&](int e) -> Equation<T> {
      const int i = top + e + 1;
      if (i >= n) return {};
      return {band.get(2, i - 1), band.get(1, i), i + 1 < n ? band.get(0, i + 1) : T{}, b.get(i)};
    });
#pragma unroll
    for (int e = 0; e < AHEAD; ++e) {
      const int k = top + e;
      if (k >= n) break;
      const bool swaps = pivot_size(rows[e].first) > pivot_size(left.first);
      const Equation<T> other = swaps ? left : rows[e];
      Equation<T> pivot = swaps ? rows[e] : left;
      if (__builtin_expect(is_below_normal(pivot.first), false)) {
        if (pivot.first == T{}) return report(at, k);
        const Real<T> by = pivot_scale(pivot.first);
        pivot = {pivot.first * by, pivot.second * by, pivot.third * by, pivot.side * by};
      }
      const T reciprocal = M::divide(convert<T>(1), pivot.first);
      const T second = upper(k, 0) = pivot.second * reciprocal;
      const T third = upper(k, 1) = pivot.third * reciprocal;
      const T side = upper(k, 2) = pivot.side * reciprocal;
      left = {other.second - other.first * second,
              other.third - other.first * third,
              {},
              other.side - other.first * side};
    }
  }

  T next = {}, after = {};
  for (int bottom = n - 1; bottom >= 0; bottom -= AHEAD) {
    const auto rows = unrolled<AHEAD>([&](int e) -> Equation<T> {
      const int k = larger(bottom - e, 0);
      return {{}, upper(k, 0), upper(k, 1), upper(k, 2)};
    });
#pragma unroll
    for (int e = 0; e < AHEAD; ++e) {
      const T solved = rows[e].side - rows[e].third * after - rows[e].second * next;
      if (e <= bottom) x.set(bottom - e, 0, solved);
      after = next, next = solved;
    }
  }
}
