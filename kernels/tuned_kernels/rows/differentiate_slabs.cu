// `differentiate.cu` for many short rows of an odd width. See `slabs.cuh`.
#include "differentiate.cu"
#include "slabs.cuh"

template <typename Formula, typename Held, u32 LANES, u32 SURE, typename Rows, typename Columns,
          typename... Given>
__global__ void __launch_bounds__(128)
    differentiate_slabs(Rows rows, Columns columns, double eps, u32 spacing_bits, Given... given) {
  using Totals = ColumnTotals<typename Held::T, 1, 0>;
  const auto work = [&](const auto& row) { Formula::apply(row, eps, Totals{}); };
  with_slab_row<Held, GradientTensors, LANES, SURE>(rows, columns, spacing_bits, work, given...);
}
