"""Gradients of `quantile`, `cov` and `corrcoef`."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from tuned_kernels.elementwise import (
    abs,
    add,
    cast,
    ceil,
    clamp,
    div,
    eq,
    floor,
    isnan,
    mul,
    round,
    sqrt,
    square,
    sub,
    where,
)
from tuned_kernels.gradients.matrices import on_diagonal
from tuned_kernels.gradients.tensors import as_dtype, reshaped, wide, zeros
from tuned_kernels.indexing import gather, scatter_add
from tuned_kernels.layout import cat, full
from tuned_kernels.products import matmul
from tuned_kernels.reduce import amax, sum
from tuned_kernels.runtime.gradient import by_operand, joint_rule
from tuned_kernels.sorting import argsort

_ROUNDINGS = {"lower": floor, "higher": ceil, "nearest": round}


def _ranks(q: Tensor | float, rows: Tensor) -> Tensor:
    """As the kernel finds them: in the input's dtype, while that can tell them apart."""
    last = rows.shape[-1] - 1
    dtype = rows.dtype if last < 2**24 else torch.float64
    if not isinstance(q, Tensor):
        q = full((), q, dtype=dtype, device=rows.device)
    return mul(reshaped(as_dtype(q, dtype), -1), last)


def _of_quantile(
    grad: Tensor,
    input: Tensor,
    q: Tensor | float,
    dim: int | None,
    interpolation: str,
    needs: Collection[str],
) -> tuple[Tensor | None, Tensor | None]:
    """Equal values count in the order of their places. A NaN takes its row's whole gradient."""
    moved = input if dim is None or not input.ndim else input.movedim(dim, -1)
    rows = reshaped(moved, 1, -1) if moved is input else reshaped(moved, -1, moved.shape[-1])
    order, last = argsort(rows.detach(), dim=1, stable=True), rows.shape[1] - 1
    ranks = where(isnan(gather(rows.detach(), 1, order[:, last:])), last, _ranks(q, rows))
    grads = reshaped(grad, -1, rows.shape[0]).T

    def place(rank: Tensor) -> Tensor:
        return gather(order, 1, cast(rank.detach(), torch.int64))

    of_q = None
    if interpolation in _ROUNDINGS:
        places, shares = place(_ROUNDINGS[interpolation](ranks)), grads
    else:
        below, above = place(floor(ranks)), place(ceil(ranks))
        is_linear = interpolation == "linear"
        weight = as_dtype(sub(ranks, floor(ranks)), grad.dtype) if is_linear else 0.5
        places = cat([below, above], 1)
        shares = cat([mul(grads, sub(1, weight) if is_linear else 0.5), mul(grads, weight)], 1)
        if is_linear and "q" in needs:
            gaps = sub(gather(rows, 1, above), gather(rows, 1, below))
            of_q = mul(sum(mul(where(eq(below, above), 0, gaps), grads), 0), last)
    if "input" not in needs:
        return None, of_q
    found = scatter_add(zeros(rows.shape, grad), 1, places, shares).view(moved.shape)
    return found if moved is input or dim is None else found.movedim(-1, dim), of_q


QUANTILE = joint_rule(_of_quantile, of=("input", "q"))


def _as_matrix(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return as_dtype(tensor, dtype)[(None,) * (2 - tensor.ndim)]


def _centred(matrix: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean is rounded, so it is taken away twice."""
    shares = 1 / matrix.shape[1] if weights is None else div(weights, sum(weights))
    for _ in range(2):
        matrix = sub(matrix, sum(mul(matrix, shares), 1, True))
    return matrix


def _of_cov(
    grad: Tensor,
    input: Tensor,
    fweights: Tensor | None,
    aweights: Tensor | None,
    correction: int,
    needs: Collection[str],
) -> tuple[Tensor, Tensor | None]:
    grad = _as_matrix(wide(grad), wide(grad).dtype)
    matrix, real = _as_matrix(input, grad.dtype), grad.dtype.to_real()
    # The degrees of freedom are a difference, and are found in double precision as the kernel does.
    ones = full(matrix.shape[1:], 1, dtype=torch.float64, device=grad.device)
    frequencies = ones if fweights is None else mul(ones, fweights)
    importances = ones if aweights is None else mul(ones, aweights)
    weights = mul(frequencies, importances)
    total = sum(weights)
    usual = div(sum(mul(weights, importances)), total)
    freedom = clamp(sub(total, mul(usual, correction)), min=0)

    deviations = _centred(matrix, as_dtype(weights, real))
    pulls = matmul(add(grad, grad.mH), deviations)
    of_input = mul(pulls, as_dtype(div(weights, freedom), real)).view(input.shape)
    if "aweights" not in needs:
        return of_input, None
    # What each observation adds to the loss, for each unit of its weight.
    own = div(as_dtype(sum(mul(pulls, deviations.conj()), 0), torch.float64), mul(freedom, 2))
    of_freedom = sub(1, mul(div(sub(mul(importances, 2), usual), total), correction))
    loss = div(sum(mul(own, weights)), freedom)
    return of_input, mul(frequencies, sub(own, mul(loss, of_freedom)))


def _of_corrcoef(grad: Tensor, input: Tensor) -> Tensor:
    grad = _as_matrix(wide(grad), wide(grad).dtype)
    deviations = _centred(_as_matrix(input, grad.dtype))
    largest = amax(abs(deviations.detach()), 1, True)  # Or the squares could leave the range.
    scaled = div(deviations, largest)
    length = sqrt(sum(square(abs(scaled)), 1, True))
    units = div(scaled, length)
    # The diagonal is constant, and its terms would only cancel.
    pulls = matmul(where(on_diagonal(grad), 0, add(grad, grad.mH)), units)
    along = sum(mul(pulls, units.conj()), 1, True).real
    return div(div(sub(pulls, mul(units, along)), length), largest).view(input.shape)


COV = joint_rule(_of_cov, of=("input", "aweights"))
CORRCOEF = by_operand(input=_of_corrcoef)
