"""Gradients of the reductions, the running sums, and the ops that pick elements by rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import (
    div,
    eq,
    exp,
    isnan,
    logical_or,
    mul,
    mul_add,
    rsqrt,
    square,
    sub,
    where,
)
from tuned_kernels.gradients.rules import derivatives
from tuned_kernels.gradients.tensors import as_dtype, of_product, wide, without_zeros, zeros
from tuned_kernels.indexing import scatter
from tuned_kernels.layout import copy_, flip
from tuned_kernels.reduce import mean, prod, sum, var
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


def _of_mean(grad: Tensor, dim: Any, input_shape: Shape) -> Tensor:
    return _of_sum(div(grad, _count(dim, input_shape)), dim, input_shape)


def _of_prod(grad: Tensor, input: Tensor, dim: Any) -> Tensor:
    input = wide(as_dtype(input, grad.dtype))
    factors, is_zero = without_zeros(input)
    totals = prod(factors, dim, True), sum(is_zero, dim, True)
    return of_product("prod", _kept(grad, dim, input.shape), input, *totals)


def _of_trace(grad: Tensor, input_shape: Shape) -> Tensor:
    found = zeros(input_shape, grad)
    copy_(found.diagonal(), grad)
    return found


derivatives("sum", input=_of_sum)
derivatives("mean", input=_of_mean)
derivatives("prod", input=_of_prod)
derivatives("trace", input=_of_trace)
derivatives(
    "dot",
    input=lambda grad, tensor: mul(tensor.conj(), grad),
    tensor=lambda grad, input: mul(input.conj(), grad),
)


def _shared_by_ties(grad: Tensor, input: Tensor, result: Tensor, dim: Any) -> Tensor:
    is_chosen = logical_or(eq(input, _kept(result, dim, input.shape)), isnan(input))
    ties = sum(is_chosen, dim, True, dtype=torch.float32)
    share = as_dtype(div(_kept(grad, dim, input.shape), ties), input.dtype)
    return where(is_chosen, share, 0)


def _at_indices(grad: Tensor, second_result: Tensor, dim: int, input_shape: Shape) -> Tensor:
    found = zeros(input_shape, grad)
    indices, grad = (_kept(each, dim, input_shape) for each in (second_result, grad))
    return scatter(found, dim, indices, grad, out=found)


derivatives("amax", "amin", "max/whole", "min/whole", input=_shared_by_ties)
derivatives("max", "min", "mode", "sort", "topk", input=_at_indices)
derivatives("median", when=lambda options: not options, input=_shared_by_ties)
derivatives("median", when=bool, input=_at_indices)


def _centred(input: Tensor, dim: Any) -> Tensor:
    return sub(input, mean(input, dim, True, dtype=torch.promote_types(input.dtype, torch.float32)))


def _per_freedom(grad: Tensor, input: Tensor, dim: Any, correction: float) -> Tensor:
    """`grad * (input - mean) / (count - correction)`."""
    freedom = _count(dim, input.shape) - (int(correction) if correction % 1 == 0 else correction)
    share = div(_kept(grad, dim, input.shape), freedom)
    return mul(_centred(input, dim), share)


derivatives(
    "var",
    input=lambda grad, input, dim, correction: _per_freedom(
        mul(wide(grad), 2), input, dim, correction
    ),
)
derivatives(
    "std",
    input=lambda grad, input, result, dim, correction: _per_freedom(
        where(eq(result, 0), 0, div(wide(grad), result)), input, dim, correction
    ),
)
derivatives(
    "logsumexp",
    input=lambda grad, input, result, dim: mul(
        exp(sub(input, wide(_kept(result, dim, input.shape)))), _kept(grad, dim, input.shape)
    ),
)


def _of_moment(grad: Tensor, input: Tensor, dim: Any, order: int, factor: float) -> Tensor:
    """For `factor` times the mean of z^order, where z is standardised."""
    inverse = rsqrt(var(wide(input), dim, keepdim=True, correction=0))
    z = mul(_centred(input, dim), inverse)
    lower = square(z) if order == 3 else mul(square(z), z)
    slope = sub(lower, mul_add(z, mean(mul(lower, z), dim, True), mean(lower, dim, True)))
    share = div(mul(_kept(grad, dim, input.shape), inverse), _count(dim, input.shape))
    return mul(slope, mul(share, order * factor))


def _of_skew(grad: Tensor, input: Tensor, dim: Any, bias: bool) -> Tensor:
    n = _count(dim, input.shape)
    factor = 1 if bias or n < 3 else math.sqrt(n * (n - 1)) / (n - 2)
    return _of_moment(grad, input, dim, 3, factor)


def _of_kurtosis(grad: Tensor, input: Tensor, dim: Any, bias: bool) -> Tensor:
    n = _count(dim, input.shape)
    factor = 1 if bias or n < 4 else (n * n - 1) / ((n - 2) * (n - 3))
    return _of_moment(grad, input, dim, 4, factor)


derivatives("skew", input=_of_skew)
derivatives("kurtosis", input=_of_kurtosis)
derivatives("cumsum", input=lambda grad, dim: flip(cumsum(flip(grad, [dim]), dim), [dim]))
derivatives(
    "exclusive_cumsum",
    input=lambda grad, dim: flip(exclusive_cumsum(flip(grad, [dim]), dim), [dim]),
)
