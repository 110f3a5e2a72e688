"""Dense results, into which a kernel of `scatter.cu` adds a matrix's entries."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.runtime.flags import is_deterministic
from tuned_kernels.runtime.layout import round_up
from tuned_kernels.sparse.entries import Entries, keys_of
from tuned_kernels.sparse.matrix import Matrix
from tuned_kernels.sparse.steps import New, Step

_scatter_all = Step("sparse.to_dense/scatter_all", "scatter.cu")


def scattered(step: Step, matrix: Matrix, parameter: int, size: int) -> Tensor:
    """The `size` elements that a kernel of `scatter.cu` makes."""
    dtype = matrix.values.dtype
    # An atomic rounds to the result's dtype, and in whatever order the threads arrive.
    is_half = dtype in (torch.float16, torch.bfloat16)
    if (is_half or is_deterministic()) and len(matrix.values) and not matrix.is_coalesced:
        entries = Entries(matrix.shape, keys_of(matrix.pattern), matrix.values)
        matrix = entries.with_totals().as_coordinates(matrix.form)
    padded = New(dtype, (round_up(size or 1, 8),), is_cleared=True)
    return step(matrix.pattern.threads, (matrix.pattern, matrix.values, parameter), padded)[:size]


def densified(matrix: Matrix) -> Tensor:
    rows, columns = matrix.shape
    return scattered(_scatter_all, matrix, columns, rows * columns).view(rows, columns)
