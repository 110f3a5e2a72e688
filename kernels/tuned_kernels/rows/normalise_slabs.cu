// `normalise.cu` for many short rows of an odd width. See `slabs.cuh`.
#include "normalise.cu"
#include "slabs.cuh"

template <typename Formula, typename Held, u32 LANES, u32 SURE, typename Rows, typename Columns,
          typename... Given>
__global__ void __launch_bounds__(128)
    normalise_slabs(Rows rows, Columns columns, double eps, u32 spacing_bits, Given... given) {
  const auto work = [&](const auto& row) { Formula::apply(row, eps); };
  with_slab_row<Held, RowTensors, LANES, SURE>(rows, columns, spacing_bits, work, given...);
}
