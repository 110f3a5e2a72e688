// What follows from a Schur form t with vectors z, of the matrix a. The arithmetic is complex,
// whether they are real or not.
#include "eigenvectors.cuh"
#include "triangular_functions.cuh"

// As in `schur_problems.py`.
enum Goal : u64 { COMPLEX_FORM, EIGENVECTORS, SQUARE_ROOT, LOGARITHM };

struct FromSchurPieces {
  Piece t, z, values, partners, mixes, work, logarithm, cells;
};

template <typename R>
OUTLINE void store(Crew& crew, const Planes<R>& to, Matrix<Complex<R>> from) {
  crew.elements(from.rows, from.columns, [&](int i, int j) { to.set(i, j, from(i, j)); });
}

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    from_schur(Site<RANK> site, Report<RANK> report, PlaneBatch<Real<T>, RANK> as,
               PlaneBatch<Real<T>, RANK> ts, PlaneBatch<Real<T>, RANK> zs,
               PlaneBatch<Real<T>, RANK> firsts, PlaneBatch<Real<T>, RANK> seconds, Goal goal,
               FromSchurPieces pieces) {
  using R = Real<T>;
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto a = as[at], t = ts[at], z = zs[at], first = firsts[at], second = seconds[at];
  const ComplexForm<T> form = {crew.memory<T>(pieces.t), crew.memory<T>(pieces.z),
                               crew.memory<T>(pieces.values), crew.memory<int>(pieces.partners)};
  const auto work = crew.memory<T>(pieces.work);
  const auto cells = crew.memory<i64>(pieces.cells);
  const int n = form.t.rows;
  const auto fail = [&](int cause) { crew.items(1, [&](int) { report(at, cause); }); };

  make_complex(crew, form, t, z, crew.memory<T>(pieces.mixes));
  const R largest = largest_of(crew, cells(0), form.t);
  if (!is_finite(largest)) return fail(goal == COMPLEX_FORM ? int(NOT_FINITE) : int(OVERFLOWS));

  if (goal == COMPLEX_FORM) {
    if (!is_finite(largest_of(crew, cells(1), form.z))) return fail(NOT_FINITE);
    const bool is_malformed = crew.largest(cells(2), n, n, [&](int i, int j) {
      if (i == j) return starts_block(t, i) && starts_block(t, i + 1);
      return i > j + 1 && !(extent(t.get(i, j)) <= rounding_level(n, largest));
    });
    if (is_malformed) return fail(NOT_A_SCHUR_FORM);
    store(crew, first, form.t);
    return store(crew, second, form.z);
  }

  if (goal == EIGENVECTORS) {
    store(crew, first, form.values);
    return find_eigenvectors(crew, form, work, largest, t.is_real(), second);
  }

  // The zeros of a semidefinite matrix come out with either sign, and its root is still real.
  const R zero = 2 * rounding_level(n, largest);
  const bool rounds_up = goal == SQUARE_ROOT && first.is_real();
  const bool has_negative = crew.largest(cells(1), n, 1, [&](int k, int) {
    T& value = form.t(k, k);
    if (rounds_up && value.re < 0 && extent(value) <= zero) value = {};
    return value.re < 0 && value.im == 0;
  });
  if (has_negative && first.is_real()) return fail(NOT_REAL);

  Matrix<T> result = form.t;
  if (goal == SQUARE_ROOT) {
    take_root(crew, result, zero);
  } else {
    result = crew.memory<T>(pieces.logarithm);
    if (is_singular(crew, form, a, largest, result, work, cells(2))) return fail(NO_LOGARITHM);
    take_logarithm(crew, form, result, work, cells(3));
    if (is_split_by_cut(crew, form, result, largest, &cells(5))) return fail(SPLIT_BY_CUT);
  }
  transform_back(crew, result, form.z, work);
  if (t.is_real() && !has_negative) crew.elements(n, n, [&](int i, int j) { result(i, j).im = 0; });
  store(crew, first, result);

  if (goal == LOGARITHM) {
    if (!is_finite(largest_of(crew, cells(4), result))) fail(OVERFLOWS);
    return;
  }
  // Rounding can give a matrix with no root a vast one, whose square is far from the matrix.
  crew.elements(n, n, [&](int i, int j) { work(i, j) = a.get(i, j); });
  multiply(crew, work, SUBTRACT, result, result);
  const R allowed = M::sqrt(M::sqrt(Format<R>::EPSILON)) * largest;
  if (!(largest_of(crew, cells(4), work) <= allowed)) fail(NO_ROOT);
}
