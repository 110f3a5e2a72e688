"""Kinds of square matrix for the general eigenproblem, and for the functions built on it."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from conformance.comparison import widened
from conformance.specs.linalg.matrices import (
    far_from_one,
    identity,
    mostly_zeros,
    orthogonal,
    rank_deficient,
)
from conformance.values import Fill, normal


def _places(fill: Fill) -> Tensor:
    """Evenly spaced from 0 to 1."""
    return torch.linspace(0, 1, fill.shape[-1], dtype=torch.float64, device=fill.generator.device)


def _noise(fill: Fill) -> Tensor:
    """Its eigenvalues fill the unit disc."""
    return widened(fill.gaussian()) / math.sqrt(max(fill.width, 1))


def _rotated(fill: Fill, matrices: Tensor) -> Tensor:
    q = orthogonal(fill, *fill.shape[-2:])
    return q @ matrices.to(q.dtype) @ q.mH


def defective(fill: Fill) -> Tensor:
    """Jordan blocks of random sizes, all for the eigenvalue 2, in a random basis."""
    diagonal = identity(_noise(fill))
    return _rotated(fill, 2 * diagonal + diagonal.roll(1, 1).triu(1) * ~fill.one_in(4))


def graded(fill: Fill) -> Tensor:
    """Its elements fall, or rise, from one corner to the other by more than the precision."""
    scales = torch.finfo(fill.dtype).eps ** _places(fill)
    matrices = fill.gaussian() * scales * scales[:, None]
    rises = replace(fill, shape=(*fill.shape[:-2], 1, 1)).one_in(2)
    return torch.where(rises, matrices.flip(-2, -1), matrices)


def unbalanced(fill: Fill) -> Tensor:
    """An ordinary matrix after a change of units, which balancing undoes."""
    scales = torch.finfo(fill.dtype).eps ** _places(fill)
    return fill.gaussian() * scales / scales[:, None]


def permutation(fill: Fill) -> Tensor:
    """The usual shifts leave a cycle as it is."""
    keys = replace(fill, shape=fill.shape[:-1], dtype=torch.float32).gaussian()
    return identity(fill.gaussian())[keys.argsort(-1)]


def shuffled_triangle(fill: Fill) -> Tensor:
    order = permutation(fill)
    return order @ fill.gaussian().triu() @ order.mT


ANY_SQUARE = (
    *(normal, defective, graded, rank_deficient, permutation),
    *(unbalanced, shuffled_triangle, mostly_zeros, far_from_one),
)


def distinct_eigenvalues(fill: Fill) -> Tensor:
    """They are far apart, some in conjugate pairs, and none is near an axis or the unit circle."""
    n, noise = fill.shape[-1], _noise(fill)
    lines = torch.arange(n, device=noise.device)
    groups = lines // 3 * 2 + (lines % 3 == 2)  # A 2 × 2 block and a single line, by turns.
    diagonal = (groups * 0.7 + 0.3 + (groups > 0) * 0.5).diag_embed() * (1 - groups // 2 % 2 * 2)
    in_block = (groups[:, None] == groups) * (lines[:, None] - lines)
    return _rotated(fill, diagonal + in_block / 2 + noise * (groups[:, None] < groups) / 4)


def right_of_zero(fill: Fill) -> Tensor:
    """Its eigenvalues lie around 3, so its root and its logarithm are real if it is."""
    noise = _noise(fill)
    return noise / 2 + 3 * identity(noise)


def wide_rotation(fill: Fill) -> Tensor:
    """It is unitary, and turns by up to 3 radians, which is near the logarithm's cut."""
    noise = _noise(fill)
    skew = noise - noise.mH
    norm = torch.linalg.matrix_norm(skew, 2, keepdim=True) if skew.numel() else skew.real
    return torch.linalg.matrix_exp(3 * skew / norm.clamp(min=1e-3))


def widely_spread(fill: Fill) -> Tensor:
    """Its eigenvalues are positive, and a third of the digits of the least are lost."""
    return _rotated(fill, (torch.finfo(fill.dtype).eps ** (_places(fill) / 3)).diag_embed())


def vast_or_tiny(fill: Fill) -> Tensor:
    is_vast = replace(fill, shape=(*fill.shape[:-2], 1, 1)).one_in(2)
    return right_of_zero(fill) * torch.where(is_vast, 1e25, 1e-25)


def indefinite(fill: Fill) -> Tensor:
    """A real one has negative eigenvalues, so its root and its logarithm are complex."""
    turn = 1 + 0.5j if fill.dtype.is_complex else 1
    values = 4 * _places(fill) - 3
    return turn * _rotated(fill, (values + torch.where(values < 0, -0.5, 0.5)).diag_embed())


def semidefinite(fill: Fill) -> Tensor:
    """It is exactly singular, and has a root."""
    factor = rank_deficient(fill)
    return factor @ factor.mH


WITH_A_LOGARITHM = (right_of_zero, defective, wide_rotation, widely_spread, vast_or_tiny)


def second_is_nilpotent(fill: Fill) -> Tensor:
    """It has neither a root nor a logarithm. The first matrix is the identity."""
    matrices = identity(fill.gaussian()).expand(fill.shape).clone()
    matrices[1] = matrices[1].roll(1, 1).triu(1)
    return matrices


def quasi_triangular(fill: Fill) -> Tensor:
    """A Schur form, with a 2 × 2 block of any eigenvalues at some of its even lines."""
    noise, columns = fill.gaussian(), fill.columns()
    has_block = (columns % 2 == 0) & ~fill.one_in(3)
    return noise.triu() + noise.triu(-1).tril(-1) * has_block


def second_is_full(fill: Fill) -> Tensor:
    """The first matrix is a Schur form."""
    matrices = quasi_triangular(fill)
    matrices[1] = 1
    return matrices


def unitary(fill: Fill) -> Tensor:
    return orthogonal(fill, *fill.shape[-2:])
