// a = u s w^H for a matrix that is not wide, and from that its pseudo-inverse or a least-squares
// solution. A wide matrix arrives transposed.
//
// First a = q r, which leaves a square. One-sided Jacobi then finds the rotation v that makes the
// columns of r^H v orthogonal: their lengths are s, and u = q v. A second QR of those columns gives
// w, which is thus orthogonal even where a singular value is zero. The columns of a are first put
// in order of length, or the rounding of a long one would swamp the short ones.
#include "failures.cuh"
#include "householder.cuh"
#include "jacobi.cuh"
#include "singular_values.cuh"

struct SvdPieces {
  Piece a, u, w, x, v, lengths, values, order, scales, sources, cell;
  HouseholderPieces householder;
  JacobiPieces jacobi;
};

template <typename T>
struct Decomposition {
  Matrix<T> u, w;
  Matrix<Real<T>> values;  // Of the matrix times `scale`.
  Real<T> scale;
};

template <typename T>
INLINE double wide_square(T x) {
  return squared(Complex<double>{real_part(x), imaginary_part(x)});
}

// Fills in `found`, or returns the `Cause` of a failure. Success is -1. If it `balances`, it takes
// columns scaled to one length, and the rows of w get those scales: a w = u s holds either way.
template <typename T>
INLINE int decompose(Crew& crew, Matrix<T> given, Part part, bool balances, const SvdPieces& pieces,
                     Decomposition<T>& found) {
  using R = Real<T>;
  const auto a = crew.memory<T>(pieces.a), x = crew.memory<T>(pieces.x),
             v = crew.memory<T>(pieces.v);
  const auto lengths = crew.memory<R>(pieces.lengths);
  const auto scales = crew.memory<R>(pieces.scales);
  const auto order = crew.memory<int>(pieces.order), sources = crew.memory<int>(pieces.sources);
  const int n = a.columns;
  const R largest = crew.largest(*crew.memory<i64>(pieces.cell).data, a.rows, n, [&](int i, int j) {
    return extent(part == HERMITIAN ? given.mirrored(i, j) : given(i, j));
  });
  if (!is_finite(largest)) return NOT_FINITE;
  found.scale = unit_scale(largest);
  Householder<T> householder(crew, pieces.householder);
  const auto scaled = [&](int i, int j) {
    return (part == HERMITIAN ? given.mirrored(i, j) : given.get(i, j)) * found.scale;
  };
  crew.column_sums(
      a.rows, n, [&](int i, int j) { return wide_square(scaled(i, j)); },
      [&](int j, double sum) {
        const R length = R(M::sqrt(sum));
        lengths(j) = -length, scales(j) = balances && length ? unit_scale(length) : 1;
      });
  find_order(crew, lengths, sources);
  crew.elements(a.rows, n,
                [&](int i, int j) { a(i, j) = scaled(i, sources(j)) * scales(sources(j)); });
  householder.factor(a);
  copy(crew, x, a.adjoint(), LOWER);
  if (!jacobi<true>(crew, x, v, pieces.jacobi)) return NOT_CONVERGED;

  crew.column_sums(
      n, n, [&](int i, int j) { return wide_square(x(i, j)); },
      [&](int j, double sum) { lengths(j) = -R(M::sqrt(sum)); });
  find_order(crew, lengths, order);
  crew.elements(a.rows, found.u.columns, [&](int i, int j) {
    found.u(i, j) = i < n && j < n ? v(i, order(j)) : convert<T>(i == j);
    if (i < n && j == 0) found.values(i) = -lengths(order(i));
  });
  householder.apply(a, found.u, false);

  crew.elements(n, n, [&](int i, int j) { v(i, j) = x(i, order(j)); });
  householder.factor(v);
  crew.elements(n, n, [&](int i, int j) {
    x(i, j) = convert<T>(i != j ? 0 : real_part(v(j, j)) < 0 ? -1 : 1);
  });
  householder.apply(v, x, true);
  crew.elements(n, n, [&](int i, int j) { found.w(sources(i), j) = x(i, j) * scales(sources(i)); });
  return -1;
}

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    svd(Site<RANK> site, Report<RANK> report, Batch<T, RANK> as, Batch<T, RANK> us,
        Batch<Real<T>, RANK> values, Batch<T, RANK> whs, Batch<T, RANK> bs, Batch<T, RANK> xs,
        Batch<Real<T>, RANK> residuals, Batch<i64, RANK> ranks, Cutoff<Real<T>, RANK> cutoff,
        u32 is_hermitian, Goal goal, u64 balances, SvdPieces pieces, Piece x_work, Piece b_work,
        Piece y_work) {
  using R = Real<T>;
  Crew crew(site);
  const auto at = site.span[crew.number];
  Decomposition<T> found = {crew.memory(pieces.u, us[at]), crew.memory(pieces.w, whs[at].adjoint()),
                            crew.memory<R>(pieces.values)};
  const int n = found.values.rows;
  const int failure =
      decompose(crew, as[at], is_hermitian ? HERMITIAN : WHOLE, balances, pieces, found);
  if (failure >= 0) return crew.items(1, [&](int) { report(at, failure); });
  const auto listed = values[at];
  crew.items(listed.rows, [&](int i) { listed.set(i, 0, found.values(i) / found.scale); });
  copy(crew, us[at], found.u);
  copy(crew, whs[at].adjoint(), found.w);
  if (goal == FACTORS) return;

  crew.wait();
  const int rank = cutoff.rank(at, found.values.data, n, found.scale);
  crew.items(ranks.first.rows, [&](int) { ranks[at](0) = rank; });
  const bool is_transposed = goal == TRANSPOSED_LEAST_SQUARES;
  const auto left = (is_transposed ? found.w.conjugated() : found.u).from(0, 0, 1 << 30, rank);
  const auto right = (is_transposed ? found.u.conjugated() : found.w).from(0, 0, 1 << 30, rank);

  // x = right y, where y is left^H b over the singular values.
  auto y = left.adjoint();
  if (goal != PSEUDO_INVERSE) {
    const auto b = crew.memory<T>(b_work);
    const auto sums = residuals[at];
    y = crew.memory<T>(y_work).from(0, 0, rank);
    multiply_deep(crew, y, left.adjoint(), bs[at], crew.memory<T>(pieces.householder.spare));
    copy(crew, b, bs[at]);
    multiply(crew, b, SUBTRACT, left, y);
    crew.column_sums(
        b.rows, sums.rows, [&](int i, int j) { return wide_square(b(i, j)); },
        [&](int j, double sum) { sums.set(j, 0, R(sum)); });
  }
  crew.elements(rank, y.columns,
                [&](int i, int j) { y(i, j) = over(y(i, j), found.values(i)) * found.scale; });
  const auto x = crew.memory(x_work, xs[at]);
  multiply(crew, x, ASSIGN, right, y);
  copy(crew, xs[at], x);
}
