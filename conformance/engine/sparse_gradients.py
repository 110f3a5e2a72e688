"""Checking gradients through sparse matrices, whose stored values are the leaves.

torch's own constructors would compute in the backward pass, and fail there on repeated entries. So
the checker joins a matrix to its values itself, and gives the reference dense matrices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.comparison import Wrong
from conformance.matrices import places_of
from conformance.recipes import Arguments, Assembled
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import sparsity

Join = Callable[[Tensor, Tensor], Tensor]


def joined(arguments: Arguments, join: Join) -> Arguments:
    """The call with `join(values, matrix)` in place of each sparse matrix."""

    def build(original: Callable[..., Any], *parts: Any) -> Tensor:
        *indices, values, shape = parts
        with compat.disable_current_modes():
            matrix = original(*indices, values.detach(), shape)
        return join(values, matrix)

    def changed(each: Assembled) -> Assembled:
        return replace(each, build=partial(build, each.build)) if each.entry else each

    args, kwargs = compat.tree_map_only(Assembled, changed, (arguments.args, {**arguments.kwargs}))
    return replace(arguments, args=args, kwargs=kwargs)


def as_dense(values: Tensor, matrix: Tensor) -> Tensor:
    return values.new_zeros(matrix.shape).index_put(_places(matrix), values, accumulate=True)


def as_sparse(values: Tensor, matrix: Tensor, *, strict: bool) -> Tensor:
    """If it is `strict`, the gradient must be coalesced, in the matrix's layout and pattern."""
    return _FromValues.apply(values, matrix, strict)  # type: ignore[no-untyped-call]


def values_of(result: Any) -> Any:
    """A sparse result as its values, which stay in the graph."""
    return _ToValues.apply(result) if sparsity.is_sparse(result) else result  # type: ignore[no-untyped-call]


def at_places_of(results: Sequence[Any], dense: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The dense reference's results, as the values of those `results` that are sparse."""
    pairs = zip(results, dense, strict=True)
    return tuple(x[_places(like)] if sparsity.is_sparse(like) else x for like, x in pairs)


def _places(matrix: Tensor) -> tuple[Tensor, Tensor]:
    with compat.disable_current_modes():
        rows, columns = places_of(matrix)
    return rows, columns


def _keys(matrix: Tensor) -> Tensor:
    major, minor = _places(matrix)[:: -1 if matrix.layout == torch.sparse_csc else 1]
    return major * max(matrix.shape) + minor


def _like(matrix: Tensor, values: Tensor) -> Tensor:
    indices, is_coalesced = sparsity.parts(matrix)[:-1], matrix.is_sparse and matrix.is_coalesced()
    return sparsity.assemble(matrix.layout, matrix.shape, *indices, values, coalesced=is_coalesced)


class _FromValues(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, matrix: Tensor, strict: bool) -> Tensor:
        context.matrix, context.strict = matrix, strict
        return _like(matrix, values.detach())

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        matrix = context.matrix
        with compat.disable_current_modes():
            if context.strict and not (
                grad.layout == matrix.layout and torch.equal(_keys(grad), _keys(matrix).unique())
            ):
                raise Wrong("gradient", "a matrix's gradient lacks its layout or its pattern")
            return grad.to_dense()[_places(matrix)], None, None


class _ToValues(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: Tensor) -> Tensor:
        with compat.disable_current_modes():
            context.matrix = matrix.detach()
            return sparsity.parts(matrix)[-1].clone()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        with compat.disable_current_modes():
            return _like(context.matrix, grad.contiguous())
