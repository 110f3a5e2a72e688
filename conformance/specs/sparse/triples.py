"""Sparse products from dense torch ops, for matrices that are large enough to stay on a GPU.

SciPy takes minutes over those. A test holds these to its results.
"""

from __future__ import annotations

import torch
from torch import Tensor

from conformance.matrices import places_of
from conformance.specs.sparse.reference import index_dtype_of, widest
from tuned_kernels.runtime import sparsity

_MOST_TERMS_AT_ONCE = 1 << 26


def _triples(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, column and value of each stored entry."""
    return *places_of(matrix), widest(sparsity.parts(matrix)[-1])


def line_lengths(matrix: Tensor, *, of_rows: bool) -> Tensor:
    dim = int(not of_rows)
    return _triples(matrix)[dim].bincount(minlength=matrix.shape[dim]).double()


def times_dense(matrix: Tensor, other: Tensor, *, transposed: bool) -> Tensor:
    rows, columns, values = _triples(matrix)
    rows, columns = (columns, rows) if transposed else (rows, columns)
    wide, values = widest(other), values.reshape(-1, *[1] * (other.ndim - 1))
    sums = wide.new_zeros(matrix.shape[transposed], *other.shape[1:])
    step = _MOST_TERMS_AT_ONCE // max(other.shape[1:].numel(), 1)
    for row, column, value in zip(*(x.split(step) for x in (rows, columns, values)), strict=True):
        sums.index_add_(0, row, value * wide[column])
    return sums.to(matrix.dtype)


def times_sparse(input: Tensor, other: Tensor) -> Tensor:
    (rows, inner, left), (lines, columns, right) = _triples(input), _triples(other)
    lengths = lines.bincount(minlength=other.shape[0])
    # Each term pairs an entry of `input` with one of the row of `other` that it names.
    firsts = torch.repeat_interleave(counts := lengths[inner])
    offsets = lengths.cumsum(0)[inner] - counts.cumsum(0)
    seconds = lines.argsort()[torch.arange(len(firsts), device=rows.device) + offsets[firsts]]

    shape = input.shape[0], other.shape[1]
    order = -1 if input.layout == torch.sparse_csc else 1
    (major, minor), (height, width) = (rows[firsts], columns[seconds])[::order], shape[::order]
    places, slots = (major * width + minor).unique(return_inverse=True)
    values = left.new_zeros(len(places)).index_add_(0, slots, left[firsts] * right[seconds])
    major, minor = places // max(width, 1), places % max(width, 1)
    if input.is_sparse:
        indices = [torch.stack((major, minor))]
    else:
        pointers = torch.searchsorted(major, torch.arange(height + 1, device=rows.device))
        indices = [each.to(index_dtype_of(input, other)) for each in (pointers, minor)]
    return sparsity.assemble(input.layout, shape, *indices, values.to(input.dtype), coalesced=True)
