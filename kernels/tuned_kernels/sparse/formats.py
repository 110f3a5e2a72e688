"""Changes of layout: the `to_` conversions, `coalesce`, `transpose` and `drop_small`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.parsing import real
from tuned_kernels.sparse.entries import Entries, entries_for, take
from tuned_kernels.sparse.entrywise_gradients import by_entries, summarised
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
from tuned_kernels.sparse.scattering import densified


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


def _checked_threshold(op: str, threshold: float) -> float:
    if not (value := real(op, "threshold", threshold)) >= 0:
        raise ValueError(f"{op}: threshold is {threshold}, and must be at least 0")
    return value


def _convert(
    op: str,
    input: Tensor,
    layout: torch.layout,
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


def _coalesce(op: str, input: Tensor, threshold: float | None) -> Tensor:
    matrix = Matrix.of(op, "input", input)
    return stored_as(input.layout, matrix, matrix.index_dtype, threshold)


def _moved(op: str, input: Tensor, move: Callable[..., Tensor], *options: Any) -> Tensor:
    return by_entries(op, lambda: move(op, input, *options), None, input)


def as_dense(op: str, name: str, input: Tensor) -> Tensor:
    return summarised(op, lambda: densified(Matrix.of(op, name, input)), lambda grad: grad, input)


@operation(gradient=NoRules.COMPOSED)
def to_coo(input: Tensor, *, threshold: float | None = None) -> Tensor:
    """A dense or sparse matrix as a coalesced COO tensor.

    A dense one's zeros are left out, and a sparse one's stored zeros are kept. With a
    `threshold`, either loses what `drop_small` would drop.
    """
    return _moved("sparse.to_coo", input, _convert, COO, None, threshold)


@operation(gradient=NoRules.COMPOSED)
def to_csr(
    input: Tensor, *, index_dtype: torch.dtype | None = None, threshold: float | None = None
) -> Tensor:
    """As `to_coo`, but CSR. Indices keep their dtype, or are int64, unless one is given."""
    return _moved("sparse.to_csr", input, _convert, CSR, index_dtype, threshold)


@operation(gradient=NoRules.COMPOSED)
def to_csc(
    input: Tensor, *, index_dtype: torch.dtype | None = None, threshold: float | None = None
) -> Tensor:
    """As `to_coo`, but CSC. Indices keep their dtype, or are int64, unless one is given."""
    return _moved("sparse.to_csc", input, _convert, CSC, index_dtype, threshold)


@operation(gradient=NoRules.COMPOSED)
def to_dense(input: Tensor) -> Tensor:
    """A sparse matrix as a contiguous one. Entries that share a place add up."""
    return as_dense("sparse.to_dense", "input", input)


@operation(gradient=NoRules.COMPOSED)
def coalesce(input: Tensor) -> Tensor:
    """The matrix in its own layout, sorted, and with the entries of each place added up."""
    return _moved("sparse.coalesce", input, _coalesce, None)


@operation(gradient=NoRules.COMPOSED)
def drop_small(input: Tensor, threshold: float = 0.0) -> Tensor:
    """As `coalesce`, but without the entries whose magnitude is at most `threshold`. NaN stays."""
    op = "sparse.drop_small"
    return _moved(op, input, _coalesce, _checked_threshold(op, threshold))


@operation(gradient=NoRules.COMPOSED)
def transpose(input: Tensor) -> Tensor:
    """The transpose, coalesced and in the same layout. `input.t()` would make CSR a view as CSC."""
    op = "sparse.transpose"

    def make() -> Tensor:
        matrix = Matrix.of(op, "input", input)
        return stored_as(input.layout, matrix.transposed(), matrix.index_dtype)

    return by_entries(op, make, None, input, is_transposed=True)
