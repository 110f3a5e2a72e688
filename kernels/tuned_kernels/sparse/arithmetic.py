"""`add`, `sub`, `mul` and `div`: merge the patterns, line the values up, and apply the dense op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tuned_kernels import elementwise
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.operands import Number
from tuned_kernels.runtime.parsing import detached, number
from tuned_kernels.sparse.entries import KEY, Entries, entries_for, marked, take
from tuned_kernels.sparse.entrywise_gradients import by_entries
from tuned_kernels.sparse.formats import as_dense
from tuned_kernels.sparse.matrix import CSC, Matrix, check_dense, operation
from tuned_kernels.sparse.steps import New, Step

_mark_shared = Step("sparse.add/mark_shared", "merge.cu")
_interleave = Step("sparse.add/interleave", "merge.cu")

Combine = Callable[[Tensor, Tensor | Number], Tensor]


def _select(keys: Tensor, others: Tensor, *, shared: bool) -> Tensor:
    marks = _mark_shared(len(keys), (keys, others, int(shared)), New(torch.bool, (len(keys),)))
    return take(keys, marked(marks))


def _union(first: Tensor, second: Tensor) -> Tensor:
    new = _select(second, first, shared=False)
    return _interleave(max(len(first), len(new)), (first, new), New(KEY, (len(first) + len(new),)))


def _merged(
    op: str,
    input: Tensor,
    other: Tensor,
    places: Callable[[Tensor, Tensor], Tensor],
    combine: Combine,
) -> Tensor:
    """Two sparse matrices. `places` makes the result's keys from theirs."""
    a, b = Matrix.of(op, "input", input), Matrix.of(op, "other", other)
    a.check_partner("other", b.values, same_dtype=False)
    if a.shape != b.shape:
        raise RuntimeError(
            f"{op}: input has shape {list(a.shape)} and other {list(b.shape)}, and sparse "
            "matrices do not broadcast"
        )
    first, second = entries_for(input.layout, a), entries_for(input.layout, b)
    keys = places(first.keys, second.keys)
    values = combine(first.values_at(keys), second.values_at(keys))
    index_dtype = a.index_dtype if a.index_dtype == b.index_dtype else torch.int64
    return Entries(first.shape, keys, values).tensor(a.form, index_dtype)


def _broadcast(matrix: Matrix, name: str, dense: Tensor) -> Tensor:
    op, own = matrix.form[:2]
    check_dense(op, name, dense, (0, 1, 2))
    matrix.check_partner(name, dense, same_dtype=False)
    if any(n not in (1, m) for n, m in zip(dense.shape[::-1], matrix.shape[::-1], strict=False)):
        raise RuntimeError(
            f"{op}: {name} has shape {list(dense.shape)}, which does not broadcast to the shape "
            f"{list(matrix.shape)} of {own}"
        )
    return dense.expand(matrix.shape)


def _scaled(matrix: Matrix, name: str, factor: Tensor | Number, combine: Combine) -> Tensor:
    """A sparse matrix with a number or a dense tensor. The pattern stays."""
    op, layout = matrix.form.op, matrix.form.layout
    if isinstance(factor, Tensor) and factor.ndim:
        dense = _broadcast(matrix, name, factor)
        entries = entries_for(layout, matrix)
        factor = entries.with_values_from(dense.T if layout == CSC else dense).values
    else:
        if isinstance(factor, Tensor):
            check_dense(op, name, factor, (0,))
        else:
            factor = number(op, name, factor)
        entries = entries_for(layout, matrix)
    scaled = entries._replace(values=combine(entries.values, factor))
    return scaled.tensor(matrix.form, matrix.index_dtype)


def _summed(op: str, input: Tensor, other: Tensor, combine: Combine) -> Tensor:
    if sparsity.is_sparse(input) == sparsity.is_sparse(other):
        make = partial(_merged, op, input, other, _union, combine)
        return by_entries(op, make, combine, input, other)
    if sparsity.is_sparse(input):
        _broadcast(Matrix.of(op, "input", input, has_gradient=True), "other", detached(other))
        return combine(as_dense(op, "input", input), other)
    _broadcast(Matrix.of(op, "other", other, has_gradient=True), "input", detached(input))
    return combine(input, as_dense(op, "other", other))


def _multiplied(op: str, input: Tensor | Number, other: Tensor | Number) -> Tensor:
    if isinstance(other, Tensor) and sparsity.is_sparse(other):
        if isinstance(input, Tensor) and input.layout != torch.strided:
            return _merged(op, input, other, partial(_select, shared=True), elementwise.mul)
        return _scaled(Matrix.of(op, "other", other), "input", input, elementwise.mul)
    return _scaled(Matrix.of(op, "input", input), "other", other, elementwise.mul)


def _divided(op: str, input: Tensor, other: Tensor | Number) -> Tensor:
    if isinstance(other, Tensor) and sparsity.is_sparse(other):
        return _merged(op, input, other, lambda own, _: own, elementwise.div)
    return _scaled(Matrix.of(op, "input", input), "other", other, elementwise.div)


@operation(gradient=NoRules.COMPOSED)
def add(input: Tensor, other: Tensor, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`, with an entry wherever either has one, in the layout of `input`.

    If one of them is dense, so is the result.
    """
    alpha = number("sparse.add", "alpha", alpha)
    return _summed("sparse.add", input, other, partial(elementwise.add, alpha=alpha))


@operation(gradient=NoRules.COMPOSED)
def sub(input: Tensor, other: Tensor, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`. In all else it is like `add`."""
    alpha = number("sparse.sub", "alpha", alpha)
    for name, each in (("input", input), ("other", other)):
        if getattr(each, "dtype", None) is torch.bool:
            raise RuntimeError(f"sparse.sub: {name} is bool, which cannot be subtracted")
    return _summed("sparse.sub", input, other, partial(elementwise.sub, alpha=alpha))


@operation(gradient=NoRules.COMPOSED)
def mul(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The elementwise product, with an entry wherever each sparse operand has one.

    Either operand may be a number, or a dense tensor that broadcasts to the other.
    """
    op = "sparse.mul"
    return by_entries(op, partial(_multiplied, op, input, other), elementwise.mul, input, other)


@operation(gradient=NoRules.COMPOSED)
def div(input: Tensor, other: Tensor | Number) -> Tensor:
    """Each entry of `input` over a number, or over the element of `other` at its place.

    The pattern is that of `input`. Where a sparse `other` has no entry, the divisor is zero.
    """
    op = "sparse.div"
    return by_entries(op, partial(_divided, op, input, other), elementwise.div, input, other)
