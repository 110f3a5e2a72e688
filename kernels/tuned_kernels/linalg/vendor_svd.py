"""The vendor variant's singular value decomposition, from cuSOLVER's `eigh` and `qr`.

Of cuSOLVER's own drivers, `gesvdj` misses our bound and `gesvd` is slower still. Here the
eigenvectors V of AᴴA, in double precision, make the columns of A·V orthogonal to within eps·‖A‖².
In A·V = Q·R, the row of R that holds a value s is then diagonal to within eps·‖A‖²/s, and to within
√eps·‖A‖ whatever s is. That is below the rounding of single precision. In double precision the rows
of the small values remain, and as they form a triangle of their own, the same is done to that.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def _nearly_diagonal(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor, Tensor]:
    """Q, the square R and V."""
    v = torch.linalg.eigh(a.mH @ a).eigenvectors.flip(-1)
    q, r = torch.linalg.qr(a @ v, mode)
    return q, r[..., : a.shape[-1], :], v


def _first_unfinished(r: Tensor, tolerance: Tensor) -> int:
    """The first row that any matrix of the batch must do again, or 0 if there is none.

    Another pass would do no better for a value that is near the largest.
    """
    sizes = r.diagonal(0, -2, -1).abs()
    is_coupled = torch.linalg.vector_norm(r.triu(1), dim=-1) > tolerance
    is_unfinished = is_coupled & (2 * sizes < sizes[..., :1])
    return int(is_unfinished.reshape(-1, r.shape[-1]).any(0).byte().argmax())


def decompose(matrices: Tensor, *, is_full: bool) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and Vh of finite matrices."""
    dtype, (rows, n) = matrices.dtype, matrices.shape[-2:]
    if rows < n:
        u, values, vh = decompose(matrices.mT, is_full=is_full)
        return vh.mT, values, u.mT
    a = matrices.to(torch.promote_types(dtype, torch.float64))
    scale = a.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    u, r, v = _nearly_diagonal(a / scale, "complete" if is_full else "reduced")
    diagonal, done = r.diagonal(0, -2, -1).real.clone(), 0
    tolerance = (4 + 2 * math.sqrt(n)) * torch.finfo(dtype).eps * diagonal[..., :1].abs()
    while a.dtype is dtype and (first := _first_unfinished(r, tolerance)):
        done += first
        left, r, right = _nearly_diagonal(r[..., first:, first:])
        u[..., done:n] = u[..., done:n] @ left
        v[..., done:] = v[..., done:] @ right
        diagonal[..., done:] = r.diagonal(0, -2, -1).real

    values, order = diagonal.abs().sort(descending=True, stable=True)
    columns = order[..., None, :]
    u[..., :n] = u[..., :n].take_along_dim(columns, -1)
    v = torch.where(diagonal[..., None, :] < 0, -v, v).take_along_dim(columns, -1)
    return u.to(dtype), (values * scale[..., 0]).to(dtype.to_real()), v.to(dtype).mH
