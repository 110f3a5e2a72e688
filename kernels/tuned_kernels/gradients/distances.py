"""Gradients of the products whose terms are not products: distances, and other semirings.

Each has a term for every pair of rows and every column. The usual distances have a kernel that sums
them. For the others, they are made for a few rows at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import (
    abs,
    add,
    div,
    eq,
    maximum,
    minimum,
    mul,
    neg,
    pow,
    sign,
    sub,
    where,
)
from tuned_kernels.elementwise.backward import pointwise_backward
from tuned_kernels.gradients.products import with_both_sides
from tuned_kernels.gradients.tensors import refuse_second_gradient, wide
from tuned_kernels.layout import cat, triu
from tuned_kernels.products import cdist, squareform
from tuned_kernels.products.distance_gradients import cdist_backward
from tuned_kernels.reduce import amax, amin, sum
from tuned_kernels.runtime.gradient import by_operand, joint_rule

_MOST_TERMS = 1 << 25
# From the pairs' gradients [m, n, 1] and the rows [m, 1, k] and [1, n, k], those of both sides.
Terms = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]


def _over_pairs(of_terms: Terms, grad: Tensor, first: Tensor, second: Tensor) -> list[Tensor]:
    rows, terms = first.shape[-2], grad.numel() * first.shape[-1]
    if terms > _MOST_TERMS and rows > 1:
        halves = zip(grad.chunk(2, -2), first.chunk(2, -2), strict=True)
        upper, lower = (_over_pairs(of_terms, *half, second) for half in halves)
        return [cat([upper[0], lower[0]], -2), add(upper[1], lower[1])]
    sides = wide(first)[..., :, None, :], wide(second)[..., None, :, :]
    of_first, of_second = of_terms(wide(grad)[..., None], *sides)
    return [sum(of_first, -2), sum(of_second, -3)]


def _of_difference(grad: Tensor, difference: Tensor, p: float) -> Tensor:
    sizes = abs(difference)
    largest = amax(sizes, -1, True)
    if p == math.inf:
        is_largest = eq(sizes, largest)
        weights = div(is_largest, sum(is_largest, -1, True, dtype=sizes.dtype))
    elif p < 1:  # Its powers stay in range, where the ratio of two sizes may not.
        weights = div(pow(sum(pow(sizes, p), -1, True), 1 / p - 1), pow(sizes, 1 - p))
    else:
        sizes = div(sizes, largest)
        weights = pow(div(sizes, pow(sum(pow(sizes, p), -1, True), 1 / p)), p - 1)
    return where(eq(difference, 0), 0, mul(mul(sign(difference), weights), grad))


def _of_points(
    needs: set[str], grad: Tensor, x1: Tensor, x2: Tensor, result: Any, p: float, metric: Any
) -> Sequence[Any]:
    def of_terms(grad: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        return [_of_difference(grad, sub(first, second), p)] * 2

    if p == 0 or metric in ("hamming", "jaccard"):
        return None, None
    # The terms are masked where a difference is 0, and their own derivatives would be lost there.
    if torch.is_grad_enabled():
        refuse_second_gradient("pdist" if x1 is x2 else "cdist")
    if p not in (1, 2):
        of_first, of_second = _over_pairs(of_terms, grad, x1, x2)
        return of_first, neg(of_second)

    grad, first, second = map(wide, (grad, x1, x2))
    if metric:  # The angles are squared distances too, between rows that were normalised.
        grad = div(grad, 0.5 if metric == "sqeuclidean" else x1.shape[-1])
    elif p == 2 and first is not x1:  # A distance in a half type has too few digits.
        result = cdist(first, second)
    first, second = (each.expand(*grad.shape[:-2], -1, -1) for each in (first, second))
    turned = None if result is None else result.mT
    return (
        cdist_backward(grad, first, second, result, p) if "x1" in needs else None,
        cdist_backward(grad.mT, second, first, turned, p) if "x2" in needs else None,
    )


def _is_euclidean(options: Sequence[Any]) -> bool:
    """Only then is the result saved."""
    return options[0] == 2 and options[1] is None


def _is_other(options: Sequence[Any]) -> bool:
    return not _is_euclidean(options)


CDIST = joint_rule(_of_points, of=["x1", "x2"], when=_is_euclidean) + joint_rule(
    lambda needs, grad, x1, x2, p, metric: _of_points(needs, grad, x1, x2, None, p, metric),
    of=["x1", "x2"],
    when=_is_other,
)


def _of_squareform(grad: Tensor) -> Tensor:
    return squareform(add(grad, grad.T), checks=False) if grad.ndim == 2 else triu(squareform(grad))


SQUAREFORM = by_operand(input=_of_squareform)


def _of_pdist(grad: Tensor, input: Tensor, p: float, metric: Any) -> Tensor:
    result = cdist(input, input) if _is_euclidean((p, metric)) and input.itemsize > 2 else None
    return _of_points({"x1"}, squareform(grad), input, input, result, p, metric)[0]


PDIST = by_operand(input=_of_pdist)

_INNER = {"plus": add, "max": maximum, "min": minimum}


def _of_semiring(grad: Tensor, a: Tensor, b: Tensor, semiring: str) -> Sequence[Tensor | None]:
    """Terms that tie for the least or the greatest share its gradient."""
    outer, inner = semiring.split("_")

    def of_terms(grad: Tensor, first: Tensor, second: Tensor) -> Sequence[Tensor]:
        if outer != "plus":
            terms = _INNER[inner](first, second)
            wins = eq(terms, (amax if outer == "max" else amin)(terms, -1, True))
            grad = where(wins, div(grad, sum(wins, -1, True, dtype=torch.float32)), 0)
        if inner == "plus":
            return grad, grad
        return pointwise_backward(_INNER[inner].__name__, (0, 1), grad, (first, second))

    if outer == "or":
        return None, None
    grad = with_both_sides(grad, a.ndim, b.ndim)
    of_a, of_b = _over_pairs(of_terms, grad, torch.atleast_2d(a), b.mT if b.ndim > 1 else b[None])
    return of_a, of_b.mT if b.ndim > 1 else of_b


SEMIRING_MATMUL = joint_rule(_of_semiring, of=["a", "b"])
