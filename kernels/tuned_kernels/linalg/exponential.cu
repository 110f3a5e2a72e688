// The exponential of a matrix. Its series is summed three terms to a product, as Paterson and
// Stockmeyer showed, and needs no solve.
#include "blas.cuh"
#include "taylor.cuh"

template <typename Stored>
INLINE auto computed(Stored element) {
  if constexpr (sizeof(Stored) == 2) {
    return convert<float>(element);
  } else {
    return element;
  }
}

template <typename Stored, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    exponential(Site<RANK> site, Batch<Stored, RANK> as, Batch<Stored, RANK> results, Piece x_work,
                Piece square_work, Piece cube_work, Piece sum_work, Piece next_work,
                Piece norm_work, Piece cell) {
  using T = decltype(computed(Stored{}));
  using R = Real<T>;
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto a = as[at], result = results[at];
  const auto x = crew.memory<T>(x_work), square = crew.memory<T>(square_work);
  const auto cube = crew.memory<T>(cube_work);
  auto sum = crew.memory<T>(sum_work), next = crew.memory<T>(next_work);
  const auto norms = crew.memory<double>(norm_work);
  const int n = a.rows;

  crew.column_sums(
      n, n, [&](int i, int j) { return double(M::abs(computed(a(i, j)))); },
      [&](int j, double norm) { norms(j) = norm; });
  const double norm =
      crew.largest(*crew.memory<i64>(cell).data, n, 1, [&](int j, int) { return norms(j); });
  const Taylor<R> taylor(norm);
  crew.elements(n, n, [&](int i, int j) { x(i, j) = taylor.scaled(computed(a.get(i, j))); });
  multiply(crew, square, ASSIGN, x, x);
  multiply(crew, cube, ASSIGN, square, x);

  // sum = 1 + x / (k + 1) + x^2 / ((k + 1)(k + 2)) + ..., from the last terms back to k = 0.
  const auto step = [&] {
    const auto last = sum;
    sum = next, next = last;
  };
  for (int k = taylor.DEGREE - 3; k >= 0; k -= 3) {
    const bool is_last = k == taylor.DEGREE - 3;
    if (!is_last) multiply(crew, next, ASSIGN, cube, sum);
    const R first = R(1) / (k + 1), second = first / (k + 2), third = second / (k + 3);
    crew.elements(n, n, [&](int i, int j) {
      const T higher = (is_last ? cube(i, j) : next(i, j)) * third + square(i, j) * second;
      next(i, j) = higher + x(i, j) * first + convert<T>(i == j);
    });
    step();
  }
  for (int done = 0; done < taylor.squarings; ++done, step())
    multiply(crew, next, ASSIGN, sum, sum);
  crew.elements(n, n, [&](int j, int i) { result.set(i, j, convert<Stored>(sum(i, j))); });
}
