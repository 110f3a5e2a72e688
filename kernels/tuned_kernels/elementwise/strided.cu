// out = Formula(in...) for any strides. A thread takes UNROLL elements, THREADS apart in the
// output's memory order, and finds each one's position with a multiply per dimension.
#include "operands.cuh"

template <typename Formula, int PACK, int THREADS, int UNROLL, typename Dims, typename Out,
          typename... In>
__global__ void __launch_bounds__(THREADS) map_strided(Dims shape, Out out, In... in) {
  static_assert(PACK == 1);
  using Offset = typename Dims::Offset;
  const Offset first = Offset(blockIdx.x) * (THREADS * UNROLL) + threadIdx.x;
  // Past the end, threads read the last element again, which keeps the loads free of branches.
  const auto positions = unrolled<UNROLL>([&](int u) {
    const Offset flat = first + u * THREADS;
    return shape.unravel(flat < shape.count ? flat : shape.count - 1);
  });
  const auto results = unrolled<UNROLL>(
      [&](int u) { return Map<Formula, Out, In...>::element(in.element(positions[u])...); });
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    if (first + u * THREADS < shape.count) out.store(positions[u], results[u]);
  }
}
