"""Small steps on batches of matrices, which the gradients of linear algebra share."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from tuned_kernels.elementwise import add, mul, sub, where
from tuned_kernels.layout import eye
from tuned_kernels.products import matmul


def product(*factors: Tensor) -> Tensor:
    return reduce(matmul, factors)


def total(*terms: Tensor | None) -> Tensor:
    """None stands for the term of a result that was not used."""
    return reduce(add, (each for each in terms if each is not None))


def on_diagonal(like: Tensor) -> Tensor:
    return eye(*like.shape[-2:], dtype=torch.bool, device=like.device)


def halve_diagonal(matrix: Tensor) -> Tensor:
    return where(on_diagonal(matrix), mul(matrix, 0.5), matrix)


def skew(matrix: Tensor) -> Tensor:
    return sub(matrix, matrix.mH)


def outside_range(basis: Tensor, matrix: Tensor) -> Tensor:
    """What is left of the columns of `matrix` beside the orthonormal columns of `basis`."""
    return sub(matrix, matmul(basis, matmul(basis.mH, matrix)))
