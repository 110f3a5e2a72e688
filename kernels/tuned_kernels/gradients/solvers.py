"""Gradients of the solvers, and of the functions of a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import linalg
from tuned_kernels.elementwise import abs, add, div, eq, lt, mul, neg, sub, where
from tuned_kernels.gradients.matrices import on_diagonal, product, total
from tuned_kernels.gradients.tensors import fitted, wide, zero
from tuned_kernels.layout import cat, tril, triu
from tuned_kernels.products import matmul
from tuned_kernels.reduce import amax, prod
from tuned_kernels.runtime.gradient import Gradient, by_operand, joint_rule

Shape = Sequence[int]


def _is_vector(a: Tensor, b_shape: Shape) -> bool:
    return len(b_shape) == 1 or tuple(b_shape) == a.shape[:-1]


def _of_matrix(of_sides: Tensor, x: Tensor, left: bool) -> Tensor:
    return neg(matmul(of_sides, x.mH) if left else matmul(x.mH, of_sides))


def _of_solve(
    needs: set[str], grad: Tensor, A: Tensor, B_shape: Shape, result: Tensor, left: bool
) -> tuple[Tensor | None, Tensor]:
    if is_vector := _is_vector(A, B_shape):
        grad, result = grad[..., None], result[..., None]
    of_sides = linalg.solve(A.mH, grad, left=left)
    of_matrix = _of_matrix(of_sides, result, left) if "A" in needs else None
    return of_matrix, of_sides[..., 0] if is_vector else of_sides


def _of_triangular(
    needs: set[str],
    grad: Tensor,
    A: Tensor,
    result: Tensor,
    upper: bool,
    left: bool,
    unitriangular: bool,
) -> tuple[Tensor | None, Tensor]:
    options: Any = {"upper": not upper, "left": left, "unitriangular": unitriangular}
    of_sides = linalg.solve_triangular(A.mH, grad, **options)
    if "A" not in needs:
        return None, of_sides
    whole, beside = _of_matrix(of_sides, result, left), int(unitriangular)
    return triu(whole, beside) if upper else tril(whole, -beside), of_sides


SOLVE = joint_rule(_of_solve, of=["A", "B"])
SOLVE_TRIANGULAR = joint_rule(_of_triangular, of=["A", "B"])
INV = by_operand(A=lambda grad, result: neg(product(result.mH, grad, result.mH)))


def _of_det(grad: Tensor, A: Tensor, result: Tensor) -> Tensor:
    with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        return mul(mul(grad, result.conj())[..., None, None], linalg.inv(A).mH)
    # A singular matrix has cofactors too. One that is not finite must not fail the whole batch.
    is_finite = lt(amax(abs(A.detach()), (-2, -1)), torch.inf)
    u, values, vh = linalg.svd(where(is_finite[..., None, None], A, 0))
    others = prod(where(on_diagonal(A), 1, values[..., None, :]), -1)
    phase = where(is_finite, mul(linalg.det(u), linalg.det(vh)).conj(), torch.nan)
    return matmul(mul(u, mul(mul(grad, phase)[..., None], others)[..., None, :]), vh)


def _of_slogdet(grads: Sequence[Any], A: Tensor, result: Tensor) -> Tensor | None:
    of_sign, of_logarithm = grads
    turn = None
    if of_sign is not None and A.is_complex():
        turn = mul(mul(of_sign, result.conj()).imag, 1j)
    if turn is None and of_logarithm is None:
        return None
    return mul(total(turn, of_logarithm)[..., None, None], linalg.inv(A).mH)


DET, SLOGDET = by_operand(A=_of_det), by_operand(A=_of_slogdet)


def _of_exponential(grad: Tensor, A: Tensor) -> Tensor:
    """The corner of the exponential of [[Aᴴ, grad], [0, Aᴴ]].

    The gradient goes in at a size of 1, so that it adds no squaring.
    """
    a, grad, n = wide(A).mH, wide(grad), A.shape[-1]
    size = amax(abs(grad.detach()), (-2, -1), keepdim=True)
    size = where(eq(size, 0), 1, size)
    upper, lower = cat([a, div(grad, size)], -1), cat([zero(a.shape, a.dtype, a.device), a], -1)
    return mul(linalg.matrix_exp(cat([upper, lower], -2))[..., :n, n:], size)


MATRIX_EXP = by_operand(A=_of_exponential)


def _through_pseudo_inverse(grad: Tensor, a: Tensor, inverse: Tensor) -> Tensor:
    """At a constant rank (Golub and Pereyra, 1973). No product is square in the longer side."""
    if a.shape[-2] > a.shape[-1]:
        return _through_pseudo_inverse(grad.mH, a.mH, inverse.mH).mH
    k = matmul(grad.mH, inverse)
    both = matmul(k, inverse.mH)
    rows_left = sub(both, product(a, inverse, both))
    gram = matmul(inverse.mH, inverse)
    columns_left = matmul(gram, sub(grad.mH, matmul(k, a)))
    return add(sub(rows_left, matmul(k.mH, inverse.mH)), columns_left)


def _of_pinv(grad: Tensor, A: Tensor, result: Tensor, hermitian: bool) -> Tensor:
    if hermitian:  # The other triangle may hold anything.
        below = tril(A, -1)
        A = add(add(below, below.mH), where(on_diagonal(A), A.real, 0))
    return _through_pseudo_inverse(grad, A, result)


# A tolerance moves the result only in jumps.
PINV: Gradient = by_operand(A=_of_pinv, atol=lambda: None, rtol=lambda: None)


def _of_lstsq(
    grads: Sequence[Any], A: Tensor, B: Tensor, result: Tensor, rcond: Any, driver: Any
) -> list[Tensor | None]:
    of_x, of_squares, _, of_values = grads
    is_vector = _is_vector(A, B.shape)
    b, x = (each[..., None] if is_vector else each for each in (B, result))
    miss = sub(b, matmul(A, x))
    of_a, of_b = [], []
    if of_x is not None:
        of_x = of_x[..., None] if is_vector else of_x
        inverse = linalg.pinv(A, rtol=_cutoff(A, rcond, driver))
        of_b.append(matmul(inverse.mH, of_x))
        unseen = sub(of_x, matmul(A.mH, of_b[0]))
        of_a += [neg(matmul(of_b[0], x.mH)), matmul(miss, matmul(inverse, of_b[0]).mH)]
        of_a.append(matmul(matmul(inverse.mH, x), unseen.mH))
    if of_squares is not None and of_squares.numel():
        of_b.append(mul(miss, mul(of_squares, 2)[..., None, :]))
        of_a.append(neg(matmul(of_b[-1], x.mH)))
    if of_values is not None and of_values.numel():
        u, _, vh = linalg.svd(A, full_matrices=False)
        of_a.append(matmul(mul(u, of_values[..., None, :]), vh))
    # The terms of a matrix that was broadcast over many systems have different shapes.
    of_matrix = [fitted(each, A.shape, A.dtype, A.device) for each in of_a]
    of_sides = [each[..., 0] if is_vector else each for each in of_b]
    return [total(*terms) if terms else None for terms in (of_matrix, of_sides)]


def _cutoff(a: Tensor, rcond: float | None, driver: str | None) -> float | None:
    if driver == "gels":
        return 0.0
    return torch.finfo(a.dtype).eps if rcond is not None and rcond < 0 else rcond


LSTSQ = joint_rule(_of_lstsq, of=["A", "B"])
