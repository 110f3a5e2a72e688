"""`sum`, `count_nonzero` and `diagonal`. Their results are dense."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels import elementwise, reduce
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.parsing import detached, integer
from tuned_kernels.sparse.entries import Entries, keys_of
from tuned_kernels.sparse.entrywise_gradients import summarised
from tuned_kernels.sparse.matrix import CSC, Matrix, operation
from tuned_kernels.sparse.multiply import Multiply
from tuned_kernels.sparse.scattering import scattered
from tuned_kernels.sparse.steps import Step

_sum = Multiply("sparse.sum")
_scatter_diagonal = Step("sparse.diagonal/scatter_diagonal", "scatter.cu")


def _oriented(matrix: Matrix, dim: int) -> Matrix:
    """The matrix whose rows run along `dim`."""
    op = matrix.form.op
    if not -2 <= integer(op, "dim", dim) < 2:
        raise IndexError(f"{op}: dim {dim} is out of range [-2, 1] for a matrix")
    return matrix if dim % 2 else matrix.transposed()


def _summed(input: Tensor, dim: int | None) -> Tensor:
    matrix = Matrix.of("sparse.sum", "input", input)
    if dim is None:
        keys_of(matrix.pattern)  # The sum needs no index, but a bad one is an error in every op.
        return reduce.sum(matrix.values)
    dtype = input.dtype if input.dtype in dtypes.INEXACT else torch.int64
    return _sum(_oriented(matrix, dim), None, dtype)


@operation(gradient=NoRules.COMPOSED)
def sum(input: Tensor, dim: int | None = None) -> Tensor:
    """The sum of all entries, of each column (`dim=0`) or of each row (`dim=1`).

    As in `torch.sum`, integers and bools give int64.
    """
    return summarised(
        "sparse.sum",
        lambda: _summed(input, dim),
        lambda grad: grad if dim is None else grad.unsqueeze(dim),
        input,
    )


@operation
def count_nonzero(input: Tensor, dim: int | None = None) -> Tensor:
    """The number of places whose value is not zero: in all, in each column or in each row.

    Stored zeros do not count, and nor do entries that cancel.
    """
    matrix = Matrix.of("sparse.count_nonzero", "input", detached(input))
    if dim is not None:
        matrix = _oriented(matrix, dim)
    elif input.layout == CSC:
        matrix = matrix.transposed()
    entries = Entries.of(matrix)
    counted = entries._replace(values=elementwise.ne(entries.values, 0))
    if dim is None:
        return reduce.sum(counted.values)
    return _sum(counted.as_rows(matrix.form, torch.int32), None, torch.int64)


@operation
def diagonal(input: Tensor, offset: int = 0) -> Tensor:
    """The main diagonal as a vector, or the one `offset` above it, as `torch.diagonal`."""
    matrix = Matrix.of("sparse.diagonal", "input", input)
    rows, columns = matrix.shape
    offset = max(min(integer("sparse.diagonal", "offset", offset), columns), -rows)
    size = min(rows + min(offset, 0), columns - max(offset, 0))
    return scattered(_scatter_diagonal, matrix, offset, size)
