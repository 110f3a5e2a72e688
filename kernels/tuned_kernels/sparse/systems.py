"""The checks that every solver makes of its matrix and of a right-hand side."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.sparse.matrix import Matrix, check_dense

SOLVED = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def square(op: str, tensor: Tensor, *, has_gradient: bool = False) -> Matrix:
    matrix = Matrix.of(op, "A", tensor, SOLVED, has_gradient=has_gradient)
    matrix.require_square()
    return matrix


def check_right_side(
    matrix: Matrix, name: str, tensor: Tensor, ranks: tuple[int, ...], *, dim: int = 0
) -> None:
    """It has a row for each place along `dim` of the matrix."""
    op, rows = matrix.form.op, matrix.shape[dim]
    check_dense(op, name, tensor, ranks)
    matrix.check_partner(name, tensor)
    if len(tensor) != rows:
        raise RuntimeError(
            f"{op}: {name} has shape {list(tensor.shape)}, and must have {rows} rows, as A has "
            f"shape {list(matrix.shape)}"
        )
