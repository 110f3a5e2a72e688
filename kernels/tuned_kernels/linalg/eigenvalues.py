"""The eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.failures import Report, unconverged
from tuned_kernels.linalg.matrices import (
    Matrices,
    one_of,
    require_matrices,
    result,
)
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Task
from tuned_kernels.linalg.template import (
    CELL,
    LinalgOp,
    jacobi_pieces,
    operation,
    returns,
    vendor,
)
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
)

# Up to this side torch gives float32 to cuSOLVER's Jacobi solver, whose vectors drift in length
# past our bound. It gives float64 to another solver.
_LARGEST_BY_JACOBI = 512


def _by_vendor(matrices: Tensor, *, triangle: str, report: Report) -> tuple[Tensor, Tensor]:
    """A finite sum clears every element at once. It is read last, not to hold up the solver."""
    total, dtype = matrices.sum(), matrices.dtype
    drifts = dtype == torch.float32 and matrices.shape[-1] <= _LARGEST_BY_JACOBI
    try:
        values, vectors = torch.linalg.eigh(matrices.double() if drifts else matrices, triangle)
    finally:
        if not cmath.isfinite(total.item()):
            read = matrices.tril() if triangle == "L" else matrices.triu()
            report.raise_unless(read.isfinite().all((-2, -1)))
    return values.to(dtype.to_real()), vectors.to(dtype)


class _Eigh(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (triangle,) = require_matrices(self.name, *operands, square=True), options
        dtype, n = tensor.dtype, tensor.shape[-1]
        values = result(to, tensor, tensor.shape[:-1], dtype.to_real())
        vectors = result(to.other(1), tensor, tensor.shape, by_columns=True)
        a = Matrices.of(tensor)
        if triangle == "U":
            adjoint = replace(tensor, conj=dtype.is_complex and not tensor.conj)
            a = Matrices.of(adjoint).transposed()
        report = Report(self.name, tensor, unconverged)
        pieces = [
            *(Piece(dtype, n, n, Role.RESULT), Piece(dtype, n, n)),
            *(Piece(values.dtype, n), Piece(torch.int32, n), CELL, *jacobi_pieces(dtype, n)),
        ]
        batched = report, a, Matrices.of(values, 1), Matrices.of(vectors)
        return LinalgProblem(
            output=values,
            others=(vectors,),
            kernel=self.kernel,
            task=Task(dtype, a.batch, batched, pieces),
            matrix=a,
            vendor=vendor(partial(_by_vendor, triangle=triangle, report=report), to, tensor),
        )


_eigh = _Eigh("eigh", "eigh", options=("UPLO",), has_vendor=True)


@operation(gradient="factorisations.EIGH")
def eigh(
    A: Tensor, UPLO: str = "L", *, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues and their eigenvectors, as `torch.linalg.eigh`.

    Only the triangle `UPLO` is read. Raises `LinAlgError` if it holds NaN or an infinity.
    """
    triangle = one_of(_eigh.name, "UPLO", UPLO, ("L", "U", "l", "u")).upper()
    return returns.linalg_eigh(_eigh.run((A,), (triangle,), out))
