// Between a symmetric matrix with a zero diagonal, and its upper triangle row after row.
#include "layout.cuh"

template <bool EXPANDS, typename Matrix, typename Vector, typename Offset>
__global__ void __launch_bounds__(256)
    reshape_distances(Matrix matrix, Vector vector, Shape<Offset, 2> square) {
  const Offset number = Offset(blockIdx.x) * blockDim.x + threadIdx.x;
  if (number >= square.count) return;
  const auto at = square.unravel(number);
  const u64 row = at[0] < at[1] ? at[0] : at[1], column = at[0] + at[1] - row;
  const Offset place = row * (2 * u64(square.sizes[0].value) - row - 3) / 2 - 1 + column;
  if constexpr (EXPANDS) {
    *matrix.address(at) = row == column ? typename Matrix::Element{} : vector.read({place});
  } else if (at[0] > at[1]) {
    *vector.address({place}) = matrix.read(at);
  }
}
