"""Gradients of the reductions, the running sums, and the ops that pick elements by rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import (
    abs,
    div,
    eq,
    exp,
    gt,
    isnan,
    logical_or,
    mul,
    mul_add,
    neg,
    square,
    sub,
    where,
)
from tuned_kernels.gradients.factors import of_factors, of_running_factors
from tuned_kernels.gradients.tensors import as_dtype, reshaped, wide, zeros
from tuned_kernels.indexing import scatter
from tuned_kernels.layout import copy_, flip
from tuned_kernels.reduce import amax, mean, std, sum
from tuned_kernels.runtime.dtypes import promoted
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.scan import cumsum, exclusive_cumsum

Shape = Sequence[int]


def _dims(dim: Any, shape: Shape) -> list[int]:
    listed = range(len(shape)) if dim in (None, ()) else dim if isinstance(dim, tuple) else [dim]
    return sorted(each % len(shape) for each in listed) if shape else []


def _count(dim: Any, shape: Shape) -> int:
    return math.prod([shape[each] for each in _dims(dim, shape)])


def _kept(reduced: Tensor, dim: Any, shape: Shape) -> Tensor:
    """A result or its gradient, with a size of 1 in each dimension that was reduced."""
    for each in _dims(dim, shape) if reduced.ndim < len(shape) else ():
        reduced = reduced.unsqueeze(each)
    return reduced


def _of_sum(grad: Tensor, dim: Any, input_shape: Shape) -> Tensor:
    return _kept(grad, dim, input_shape).expand(input_shape)


def _of_mean(grad: Tensor, dim: Any, dtype: Any, input_shape: Shape) -> Tensor:
    """With a `dtype`, the input may hold a quotient that the result's gradient could not."""
    share = div(grad if dtype is None else wide(grad), _count(dim, input_shape))
    return _of_sum(share, dim, input_shape)


def _of_prod(grad: Tensor, input: Tensor, dim: Any) -> Tensor:
    dims = _dims(dim, input.shape)
    last = list(range(-len(dims), 0))
    moved = wide(as_dtype(input, grad.dtype)).movedim(dims, last)
    rows = reshaped(moved, -1, _count(dim, input.shape))
    found = of_factors(reshaped(wide(grad), -1, 1), rows)
    return reshaped(found, *moved.shape).movedim(last, dims)


def _of_trace(grad: Tensor, input_shape: Shape) -> Tensor:
    found = zeros(input_shape, grad)
    copy_(found.diagonal(), grad)
    return found


SUM = by_operand(input=_of_sum)
MEAN = by_operand(input=_of_mean)
PROD = by_operand(input=_of_prod)
TRACE = by_operand(input=_of_trace)
DOT = by_operand(
    input=lambda grad, tensor: mul(tensor.conj(), grad),
    tensor=lambda grad, input: mul(input.conj(), grad),
)


def _shared_by_ties(grad: Tensor, input: Tensor, result: Tensor, dim: Any) -> Tensor:
    is_chosen = logical_or(eq(input, _kept(result, dim, input.shape)), isnan(input))
    ties = sum(is_chosen, dim, True, dtype=promoted(input.dtype, torch.float32))
    share = as_dtype(div(_kept(grad, dim, input.shape), ties), input.dtype)
    return where(is_chosen, share, 0)


def _at_indices(grad: Tensor, second_result: Tensor, dim: int, input_shape: Shape) -> Tensor:
    found = zeros(input_shape, grad)
    indices, grad = (_kept(each, dim, input_shape) for each in (second_result, grad))
    return scatter(found, dim, indices, grad, out=found)


SHARED_BY_TIES = by_operand(input=_shared_by_ties)
AT_INDICES = by_operand(input=_at_indices)
MEDIAN = by_operand(when=lambda options: not options, input=_shared_by_ties) + by_operand(
    when=bool, input=_at_indices
)


def _deviations(input: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    """The distances from the mean, each times a power of two, and that power for each row.

    It is 1 unless a distance could overflow. The mean is rounded, so it is taken away twice.
    """
    rough = mean(input.detach(), dim, True, dtype=promoted(input.dtype, torch.float32))
    scale = as_dtype(where(gt(abs(rough), 2.0**60), 0.25, 1.0), rough.dtype.to_real())
    distances = mul_add(input, scale, mul(rough, neg(scale)))
    return sub(distances, mean(distances, dim, True)), scale


def _freedom(input: Tensor, dim: Any, correction: float) -> float:
    return _count(dim, input.shape) - (int(correction) if correction % 1 == 0 else correction)


def _of_var(grad: Tensor, input: Tensor, dim: Any, correction: float) -> Tensor:
    deviations, scale = _deviations(input, dim)
    share = div(wide(_kept(grad, dim, input.shape)), _freedom(input, dim, correction))
    return mul(deviations, mul(share, div(2, scale)))


def _of_std(grad: Tensor, input: Tensor, dim: Any, correction: float) -> Tensor:
    """The result is not used, as it is rounded and may have left the range."""
    deviations, _ = _deviations(input, dim)
    spread = std(deviations, dim, keepdim=True, correction=0)
    z = div(deviations, where(eq(spread, 0), 1, spread))
    count, freedom = _count(dim, input.shape), _freedom(input, dim, correction)
    root = math.sqrt(count * freedom) if freedom >= 0 else math.inf  # As in PyTorch.
    return mul(z, div(wide(_kept(grad, dim, input.shape)), root))


def _of_logsumexp(grad: Tensor, input: Tensor, dim: Any) -> Tensor:
    """The result is not used, as beside a large element its rounding loses the sum."""
    powers = exp(sub(input, wide(amax(input.detach(), _dims(dim, input.shape), True))))
    total = sum(powers, dim, True)
    # Beside an infinity, the finite elements still have no share.
    return mul(powers, div(_kept(grad, dim, input.shape), where(isnan(total), 1, total)))


VAR = by_operand(input=_of_var)
STD = by_operand(input=_of_std)
LOGSUMEXP = by_operand(input=_of_logsumexp)


def _of_moment(grad: Tensor, input: Tensor, dim: Any, order: int, factor: float) -> Tensor:
    """For `factor` times the mean of z^order, where z is standardised."""
    deviations, scale = _deviations(input, dim)
    spread = std(deviations, dim, keepdim=True, correction=0)
    z = div(deviations, spread)
    lower = square(z) if order == 3 else mul(square(z), z)
    derivative = sub(lower, mul_add(z, mean(mul(lower, z), dim, True), mean(lower, dim, True)))
    share = div(mul(_kept(grad, dim, input.shape), scale), _count(dim, input.shape))
    return div(mul(derivative, mul(share, order * factor)), spread)


def _of_skew(grad: Tensor, input: Tensor, dim: Any, bias: bool) -> Tensor:
    n = _count(dim, input.shape)
    factor = 1 if bias or n < 3 else math.sqrt(n * (n - 1)) / (n - 2)
    return _of_moment(grad, input, dim, 3, factor)


def _of_kurtosis(grad: Tensor, input: Tensor, dim: Any, bias: bool) -> Tensor:
    n = _count(dim, input.shape)
    factor = 1 if bias or n < 4 else (n * n - 1) / ((n - 2) * (n - 3))
    return _of_moment(grad, input, dim, 4, factor)


SKEW = by_operand(input=_of_skew)
KURTOSIS = by_operand(input=_of_kurtosis)
CUMPROD = by_operand(input=of_running_factors)
CUMSUM = by_operand(input=lambda grad, dim: flip(cumsum(flip(grad, [dim]), dim), [dim]))
EXCLUSIVE_CUMSUM = by_operand(
    input=lambda grad, dim: flip(exclusive_cumsum(flip(grad, [dim]), dim), [dim])
)
