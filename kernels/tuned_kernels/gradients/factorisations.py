"""Gradients of the factorisations. As in PyTorch, that of a Hermitian input is Hermitian."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import add, div, eq, mul, sub, where
from tuned_kernels.gradients.matrices import (
    halve_diagonal,
    on_diagonal,
    outside_range,
    product,
    skew,
    total,
)
from tuned_kernels.gradients.tensors import as_dtype
from tuned_kernels.indexing import gather
from tuned_kernels.layout import arange, cat, pad, tril, triu
from tuned_kernels.linalg import solve, solve_triangular
from tuned_kernels.products import matmul
from tuned_kernels.runtime.gradient import by_operand

Grads = Sequence[Any]


def _of_cholesky(grad: Tensor, result: Tensor, upper: bool) -> Tensor:
    factor, grad = (result.mH, grad.mH) if upper else (result, grad)
    half = mul(tril(matmul(factor.mH, tril(grad))), 0.5)
    middle = solve_triangular(factor.mH, add(half, tril(half, -1).mH), upper=True)
    return solve_triangular(factor, middle, upper=False, left=False)


def _rows_after(pivots: Tensor, rows: int) -> Tensor:
    """Where each row ends. The swaps are composed in pairs, so the steps are few."""
    places, steps = (arange(n, device=pivots.device) for n in (rows, pivots.shape[-1]))
    own, other = steps[:, None], sub(as_dtype(pivots, torch.int64), 1)[..., None]
    moves = where(eq(places, own), other, where(eq(places, other), own, places))
    while (count := moves.shape[-2]) > 1:
        paired = gather(moves[..., 1::2, :], -1, moves[..., : count - 1 : 2, :])
        moves = cat([paired, moves[..., -1:, :]], -2) if count % 2 else paired
    return moves[..., 0, :]


def _of_lu(grad: Tensor, result: Tensor, second_result: Tensor) -> Tensor:
    """The leading square is factored, and the rest of the longer side solves a triangle of it."""
    rows, columns = result.shape[-2:]
    k = min(rows, columns)
    square, of_square = result[..., :k, :k], grad[..., :k, :k]
    lower, upper = where(on_diagonal(square), 1, tril(square)), triu(square)
    of_lower, of_upper, rest = tril(of_square, -1), triu(of_square), []
    if rows > k:
        rest = [solve_triangular(upper.mH, grad[..., k:, :], upper=False, left=False)]
        of_upper = sub(of_upper, triu(matmul(result[..., k:, :].mH, rest[0])))
    elif columns > k:
        rest = [solve_triangular(lower.mH, grad[..., k:], upper=True)]
        of_lower = sub(of_lower, tril(matmul(rest[0], result[..., k:].mH), -1))
    middle = add(tril(matmul(lower.mH, of_lower), -1), triu(matmul(of_upper, upper.mH)))
    middle = solve_triangular(lower.mH, middle, upper=True)
    middle = solve_triangular(upper.mH, middle, upper=False, left=False)
    swapped = cat([middle, *rest], -2 if rows > k else -1)
    return gather(swapped, -2, _rows_after(second_result, rows)[..., None].expand(swapped.shape))


def _of_qr(grads: Grads, result: Tensor, second_result: Tensor, mode: str) -> Tensor:
    (of_q, of_r), q, r = grads, result, second_result
    if mode == "r" or r.shape[-2] > r.shape[-1]:
        raise RuntimeError(
            f'linalg.qr: mode="{mode}" has no backward for this matrix. Use mode="reduced".'
        )
    k, of_r = r.shape[-2], None if of_r is None else triu(of_r)
    mixed = total(
        None if of_q is None else matmul(q.mH, of_q),
        None if of_r is None else mul(matmul(of_r, r.mH), -1),
    )
    turned = matmul(q, halve_diagonal(tril(skew(mixed))))
    if of_q is not None and q.shape[-2] > k:
        turned = add(turned, outside_range(q, of_q))
    leading = solve_triangular(r[..., :k].mH, turned, upper=False, left=False)
    return total(pad(leading, (0, r.shape[-1] - k)), None if of_r is None else matmul(q, of_r))


def _over_gaps(matrix: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) over `values[j] - values[i]`. A vector's own phase is held, so 0 for i = j."""
    diagonal = on_diagonal(matrix)
    gaps = where(diagonal, 1, sub(values[..., None, :], values[..., None]))
    return where(diagonal, 0, div(matrix, gaps))


def _of_eigh(grads: Grads, result: Tensor, second_result: Tensor) -> Tensor:
    (of_values, of_vectors), vectors = grads, second_result
    scaled = None if of_values is None else mul(vectors, of_values[..., None, :])
    turned = None
    if of_vectors is not None:
        turns = mul(skew(matmul(vectors.mH, of_vectors)), 0.5)
        turned = matmul(vectors, _over_gaps(turns, result))
    return matmul(total(scaled, turned), vectors.mH)


def _of_eig(grads: Grads, result: Tensor, second_result: Tensor) -> Tensor:
    """V⁻ᴴ·M·Vᴴ (Giles, 2008), where each vector's length and phase are held."""
    (of_values, of_vectors), vectors = grads, second_result
    scaled = None if of_values is None else mul(of_values[..., None], vectors.mH)
    turned = None
    if of_vectors is not None:
        overlaps = matmul(vectors.mH, of_vectors)
        along = mul(vectors, overlaps.diagonal(0, -2, -1)[..., None, :])
        turns = sub(overlaps, matmul(vectors.mH, along))
        turned = matmul(_over_gaps(turns, result.conj()), vectors.mH)
    return solve(vectors.mH, total(scaled, turned))


def _turned_by(u: Tensor, of_u: Tensor, values: Tensor) -> Tensor:
    """What the gradient of one side's vectors adds, before the product with the other side's."""
    turns, by_column = skew(matmul(u.mH, of_u)), values[..., None, :]
    shares = div(by_column, add(by_column, values[..., None]))
    middle = mul(_over_gaps(turns, values), shares)
    if u.is_complex():  # The two vectors of a pair may not turn apart.
        middle = where(on_diagonal(turns), div(turns, mul(by_column, 4)), middle)
    inside = matmul(u, middle)
    is_tall = u.shape[-2] > u.shape[-1]
    return add(inside, div(outside_range(u, of_u), by_column)) if is_tall else inside


def _of_svd(grads: Grads, result: Tensor, second_result: Tensor, third_result: Tensor) -> Tensor:
    """Vectors beyond the shorter side are any that complete a basis, and count as constants."""
    (of_u, of_values, of_vh), values = grads, second_result
    k = values.shape[-1]
    u, vh = result[..., :k], third_result[..., :k, :]
    return total(
        None if of_values is None else product(mul(u, of_values[..., None, :]), vh),
        None if of_u is None else matmul(_turned_by(u, of_u[..., :k], values), vh),
        None if of_vh is None else matmul(u, _turned_by(vh.mH, of_vh[..., :k, :].mH, values).mH),
    )


CHOLESKY, LU_FACTOR, QR = (by_operand(A=each) for each in (_of_cholesky, _of_lu, _of_qr))
EIG, EIGH, SVD = (by_operand(A=each) for each in (_of_eig, _of_eigh, _of_svd))
