// a = q r by Householder's reflectors, with as many columns of q as the call has room for.
#include "householder.cuh"

template <typename T, int RANK>
__global__ void __launch_bounds__(MOST_THREADS)
    qr(Site<RANK> site, Batch<T, RANK> as, Batch<T, RANK> qs, Batch<T, RANK> rs, Piece a_work,
       Piece q_work, HouseholderPieces pieces) {
  Crew crew(site);
  const auto at = site.span[crew.number];
  const auto a = crew.memory(a_work, rs[at]), q = crew.memory(q_work, qs[at]);
  Householder<T> householder(crew, pieces);
  copy(crew, a, as[at]);
  householder.factor(a);
  if (q.columns) {
    make_identity(crew, q);
    householder.apply(a, q, true);
    copy(crew, qs[at], q);
  }
  copy(crew, rs[at], a, UPPER);
}
