"""Changes of layout: the `to_` conversions, `coalesce`, `transpose` and `drop_small`."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.runtime.flags import is_deterministic
from tuned_kernels.runtime.layout import round_up
from tuned_kernels.runtime.parsing import real
from tuned_kernels.sparse.entries import Entries, entries_for, keys_of, take
from tuned_kernels.sparse.matrix import (
    COO,
    CSC,
    CSR,
    Form,
    Matrix,
    check_dense,
    check_takes,
    operation,
)
from tuned_kernels.sparse.steps import New, Step

_scatter_all = Step("sparse.to_dense/scatter_all", "scatter.cu")


def stored_as(
    layout: torch.layout, matrix: Matrix, index_dtype: torch.dtype, threshold: float | None = None
) -> Tensor:
    """A sorted tensor with no repeated place, which shares no memory with `matrix`."""
    entries = entries_for(layout, matrix)
    if threshold is not None:
        entries = entries.above(threshold)
    elif entries.values is matrix.values:
        entries = entries._replace(values=take(matrix.values, None))
    return entries.tensor(matrix.form._replace(layout=layout), index_dtype)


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


def _checked_threshold(op: str, threshold: float) -> float:
    if not (value := real(op, "threshold", threshold)) >= 0:
        raise ValueError(f"{op}: threshold is {threshold}, and must be at least 0")
    return value


def _convert(
    op: str,
    layout: torch.layout,
    input: Tensor,
    index_dtype: torch.dtype | None,
    threshold: float | None,
) -> Tensor:
    threshold = None if threshold is None else _checked_threshold(op, threshold)
    if index_dtype is not None and index_dtype not in sparsity.INDEX_DTYPES:
        raise TypeError(f"{op}: index_dtype must be torch.int32 or torch.int64, not {index_dtype}")
    if getattr(input, "layout", torch.strided) != torch.strided:
        matrix = Matrix.of(op, "input", input)
        return stored_as(layout, matrix, index_dtype or matrix.index_dtype, threshold)
    check_dense(op, "input", input, (2,))
    check_takes(op, "input", input.dtype, dtypes.NUMBERS)
    form = Form(op, "input", layout, *input.shape)
    entries = Entries.of_dense(form, input.T if layout == CSC else input, threshold)
    return entries.tensor(form, index_dtype or torch.int64)


@operation
def to_coo(input: Tensor, *, threshold: float | None = None) -> Tensor:
    """A dense or sparse matrix as a coalesced COO tensor.

    A dense one's zeros are left out, and a sparse one's stored zeros are kept. With a
    `threshold`, either loses what `drop_small` would drop.
    """
    return _convert("sparse.to_coo", COO, input, None, threshold)


@operation
def to_csr(
    input: Tensor, *, index_dtype: torch.dtype | None = None, threshold: float | None = None
) -> Tensor:
    """As `to_coo`, but CSR. Indices keep their dtype, or are int64, unless one is given."""
    return _convert("sparse.to_csr", CSR, input, index_dtype, threshold)


@operation
def to_csc(
    input: Tensor, *, index_dtype: torch.dtype | None = None, threshold: float | None = None
) -> Tensor:
    """As `to_coo`, but CSC. Indices keep their dtype, or are int64, unless one is given."""
    return _convert("sparse.to_csc", CSC, input, index_dtype, threshold)


@operation
def to_dense(input: Tensor) -> Tensor:
    """A sparse matrix as a contiguous one. Entries that share a place add up."""
    return densified(Matrix.of("sparse.to_dense", "input", input))


@operation
def coalesce(input: Tensor) -> Tensor:
    """The matrix in its own layout, sorted, and with the entries of each place added up."""
    matrix = Matrix.of("sparse.coalesce", "input", input)
    return stored_as(input.layout, matrix, matrix.index_dtype)


@operation
def drop_small(input: Tensor, threshold: float = 0.0) -> Tensor:
    """As `coalesce`, but without the entries whose magnitude is at most `threshold`. NaN stays."""
    op = "sparse.drop_small"
    matrix = Matrix.of(op, "input", input)
    return stored_as(input.layout, matrix, matrix.index_dtype, _checked_threshold(op, threshold))


@operation
def transpose(input: Tensor) -> Tensor:
    """The transpose, coalesced and in the same layout. `input.t()` would make CSR a view as CSC."""
    matrix = Matrix.of("sparse.transpose", "input", input)
    return stored_as(input.layout, matrix.transposed(), matrix.index_dtype)
