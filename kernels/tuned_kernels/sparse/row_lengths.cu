// The length of the longest row. A thread measures several, and a warp makes one atomic at most.
#include "collectives.cuh"
#include "matrix.cuh"

struct Longer {
  static INLINE i64 combine(i64 first, i64 second) { return first > second ? first : second; }
};

// With `starts`, entry e counts for `starts[e + 1] - starts[e]`.
template <typename Rows, typename Starts, typename Tally>
__global__ void find_longest(Rows rows, Starts starts, Tally longest) {
  i64 length = 0;
  for (i64 row = thread_number(); row < rows.rows(); row += i64(gridDim.x) * blockDim.x) {
    Span span = rows.span(row);
    if constexpr (is_given<Starts>) span = {starts[span.begin], starts[span.end]};
    length = Longer::combine(length, span.end - span.begin);
  }
  length = warp_reduce<Longer>(length);
  if (lane_id() == 0 && length > longest[0]) atomicMax(&longest[0], length);
}
