"""Gradients of the gathers and the scatters, each of which is mostly the other.

Sums over repeated indices are made in float32, and rounded once when the rule has finished.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import clamp, div, eq, where
from tuned_kernels.gradients.factors import of_product, without_zeros
from tuned_kernels.gradients.tensors import (
    as_dtype,
    reshaped,
    scaled,
    wide,
    zero,
    zeros,
)
from tuned_kernels.indexing import (
    gather,
    index_add,
    index_copy,
    index_put,
    index_select,
    scatter,
    scatter_add,
    scatter_reduce,
)
from tuned_kernels.indexing import index as at_key
from tuned_kernels.indexing.keys import Pattern, joined_key
from tuned_kernels.layout import arange, fill_, full, pad
from tuned_kernels.runtime.gradient import by_operand, joint_rule

Shape = Sequence[int]


def _of_index_select(grad: Tensor, dim: int, index: Tensor, input_shape: Shape) -> Tensor:
    """`index_add` totals halves in float32 itself, and need not widen the whole target for it."""
    grad = grad if grad.itemsize == 2 else wide(grad)
    found = zeros(input_shape, grad)
    return index_add(found, dim, index, grad, out=found)


def _of_gather(grad: Tensor, dim: int, index: Tensor, input_shape: Shape) -> Tensor:
    grad = wide(grad)
    found = zeros(input_shape, grad)
    return scatter_add(found, dim, index, grad, out=found)


def _of_key(grad: Tensor, key: Any, shape: Shape) -> Tensor:
    grad = wide(grad)
    found = zeros(shape, grad)
    return index_put(found, key, grad, accumulate=True, out=found)


def _of_embedding(
    grad: Tensor, input: Tensor, weight_shape: Shape, padding_idx: Any, scale_grad_by_freq: bool
) -> Tensor:
    rows = reshaped(input, input.numel())
    grad = reshaped(grad, input.numel(), grad.shape[-1])
    grad = wide(grad) if scale_grad_by_freq else grad
    found = _of_index_select(grad, 0, rows, weight_shape)
    if scale_grad_by_freq:
        counts = _of_index_select(_ones(rows.shape, found), 0, rows, weight_shape[:1])
        found = div(found, clamp(counts, min=1)[:, None])
    if padding_idx is not None:
        fill_(found[padding_idx], 0)
    return found


def _of_gather_nd(grad: Tensor, index: Tensor, batch_dims: int, input_shape: Shape) -> Tensor:
    *entries, _ = index.shape
    batches = [
        arange(size, device=index.device).view(size, *[1] * (len(entries) - dim - 1))
        for dim, size in enumerate(entries[:batch_dims])
    ]
    # With a dimension added for it, this index gives the key its shape even if it is the only one.
    first = zero(entries or [1], torch.int64, index.device)
    key = first, *batches, *as_dtype(index, torch.int64).unbind(-1)
    return _of_key(grad, key, (1, *input_shape))[0]


def _of_masked_select(grad: Tensor, mask: Tensor, input_shape: Shape) -> Tensor:
    found = zeros((1, *torch.broadcast_shapes(input_shape, mask.shape)), grad)
    return index_put(found, mask.expand(found.shape), grad, out=found)[0]


INDEX_SELECT = by_operand(input=_of_index_select)
GATHER = by_operand(input=_of_gather)
EMBEDDING = by_operand(weight=_of_embedding)
GATHER_ND = by_operand(input=_of_gather_nd)
MASKED_SELECT = by_operand(input=_of_masked_select)
INDEX = by_operand(
    x=lambda grad, pattern, key, x_shape: _of_key(grad, joined_key(pattern, key), x_shape)
)


def _of_what_stays(grad: Tensor, pattern: Pattern, key: Sequence[Any], accumulate: bool) -> Tensor:
    return grad if accumulate else index_put(grad, joined_key(pattern, key), 0)


def _of_slices(grad: Tensor, dim: int, index: Tensor, source_shape: Shape) -> Tensor:
    return reshaped(index_select(grad, dim, index), *source_shape)


INDEX_PUT = by_operand(
    x=_of_what_stays, values=lambda grad, pattern, key: at_key(grad, joined_key(pattern, key))
)
INDEX_ADD = by_operand(
    input=lambda grad: grad,
    source=lambda grad, dim, index, source_shape, alpha: scaled(
        _of_slices(grad, dim, index, source_shape), alpha
    ),
)
INDEX_COPY = by_operand(
    input=lambda grad, dim, index, source_shape: index_copy(
        grad, dim, index, zero(source_shape, grad.dtype, grad.device)
    ),
    source=_of_slices,
)


def _ones(shape: Shape, like: Tensor) -> Tensor:
    return full((), 1, dtype=like.dtype.to_real(), device=like.device).expand(shape)


def _framed(used: Tensor, src_shape: Shape) -> Tensor:
    """A scatter uses only as much of `src` as `index` covers."""
    if not used.numel():
        return zero(src_shape, used.dtype, used.device)
    if used.ndim != len(src_shape):
        used = used.view([1] * len(src_shape))
    margins = [size - own for own, size in zip(used.shape, src_shape, strict=True)]
    return pad(used, [n for size in margins[::-1] for n in (0, size)]) if any(margins) else used


def _of_src(grad: Tensor, dim: int, index: Tensor, src_shape: Shape) -> Tensor:
    return _framed(gather(grad, dim, index), src_shape)


def _of_reduced(
    grad: Tensor,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool,
) -> tuple[Tensor, Tensor]:
    """For any reduction but a sum."""
    grad, shape = wide(grad), src.shape
    input, src = wide(input), wide(src[tuple(map(slice, index.shape[: src.ndim]))])

    def combined(own: Tensor, others: Tensor, how: str) -> Tensor:
        return scatter_reduce(own, dim, index, others, how, include_self=include_self)

    def counted(own: Tensor, others: Tensor) -> Tensor:
        own, others = (as_dtype(each, torch.int64) for each in (own, others))
        return combined(own, others, "sum")

    def gathered(tensor: Tensor) -> Tensor:
        return gather(tensor, dim, index)

    if reduce == "mean":
        own = div(grad, counted(_ones(input.shape, grad), _ones(src.shape, grad)))
        theirs = gathered(own)
    elif reduce in ("prod", "multiply"):
        # The whole product may be out of range where that of the other factors is not.
        double = torch.promote_types(grad.dtype, torch.float64)
        input, src = as_dtype(input, double), as_dtype(src, double)
        (factors, are_zero), (src_factors, src_are_zero) = map(without_zeros, (input, src))
        totals = combined(factors, src_factors, "prod"), counted(are_zero, src_are_zero)
        own = of_product("scatter_reduce", grad, input, *totals)
        theirs = of_product("scatter_reduce", gathered(grad), src, *map(gathered, totals))
    else:
        result = combined(input, src, reduce)
        wins, src_wins = eq(input, result), eq(src, gathered(result))
        share = div(grad, counted(wins, src_wins))
        own, theirs = where(wins, share, 0), where(src_wins, gathered(share), 0)
    return own if include_self else scatter(own, dim, index, 0), _framed(theirs, shape)


def _of_scatter_product(
    grad: Tensor, input: Tensor, dim: int, index: Tensor, src: Any
) -> Sequence[Tensor]:
    if isinstance(src, Tensor):
        return _of_reduced(grad, input, dim, index, src, "prod", True)
    return [scatter(grad, dim, index, src.conjugate(), reduce="multiply")]


def _is_linear(options: Sequence[Any]) -> bool:
    """Then neither operand is saved."""
    return options[1] in (None, "add", "sum")


def _is_not_linear(options: Sequence[Any]) -> bool:
    return not _is_linear(options)


SCATTER_ADD = by_operand(input=lambda grad: grad, src=_of_src)
SCATTER = by_operand(
    when=_is_linear,
    input=lambda grad, dim, index, reduce: grad if reduce else scatter(grad, dim, index, 0),
    src=_of_src,
)
SCATTER_REDUCE = by_operand(
    when=_is_linear,
    input=lambda grad, dim, index, include_self: (
        grad if include_self else scatter(grad, dim, index, 0)
    ),
    src=_of_src,
)
SCATTER += joint_rule(_of_scatter_product, of=["input", "src"], when=_is_not_linear)
SCATTER_REDUCE += joint_rule(_of_reduced, of=["input", "src"], when=_is_not_linear)
