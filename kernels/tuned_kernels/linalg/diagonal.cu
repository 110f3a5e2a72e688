// Reports a zero on the diagonal of a triangle, ahead of its solve. It also clears the solve's
// `counters`, which saves a launch.
#include "failures.cuh"

template <typename T, int RANK>
__global__ void check_diagonal(Span<RANK> span, Report<RANK> report, Batch<T, RANK> ls,
                               Divisor<u64> side, u64* counters, u64 words) {
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, number = side.divide(thread);
  if (thread < words) counters[thread] = 0;
  if (!span.has(number)) return;
  const auto at = span[number];
  const int i = thread - number * side.value;
  if (ls[at](i, i) == 0) report(at, i);
}
