"""Cholesky's factorisation, and QR."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.failures import Report, indefinite
from tuned_kernels.linalg.matrices import NONE, Matrices, one_of, require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Task, result_if
from tuned_kernels.linalg.template import (
    LinalgOp,
    householder_pieces,
    operation,
    returns,
    vendor,
)
from tuned_kernels.runtime.operands import Destination, Operand
from tuned_kernels.runtime.parsing import flag


class _Cholesky(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (upper,) = require_matrices(self.name, *operands, square=True), options
        output = result(to, tensor, tensor.shape, by_columns=True)
        # The upper factor is the transpose of the lower factor of the transpose.
        a, factor = (Matrices.of(each).transposed(upper) for each in (tensor, output))
        task = Task(
            tensor.dtype,
            a.batch,
            [Report(self.name, tensor, indefinite), a, factor],
            [Piece(tensor.dtype, a.rows, a.rows, Role.RESULT)],
        )
        return LinalgProblem(
            output=output,
            kernel=self.kernel,
            task=task,
            matrix=a,
            traits={"upper": upper},
            vendor=vendor(partial(torch.linalg.cholesky, upper=upper), to, tensor),
        )


class _QR(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (mode,) = require_matrices(self.name, *operands), options
        a, dtype = Matrices.of(tensor), tensor.dtype
        count = min(a.rows, a.columns)
        inner = a.rows if mode == "complete" else count
        if mode == "r":
            q_output, q = result(to, tensor, [0]), NONE
        else:
            q_output = result(to, tensor, (*a.batch, a.rows, inner), by_columns=True)
            q = Matrices.of(q_output)
        r_output = result(to.other(1), tensor, (*a.batch, inner, a.columns), by_columns=True)
        pieces = [
            Piece(dtype, a.rows, a.columns, result_if(inner == a.rows)),
            Piece(dtype, q.rows, q.columns, Role.RESULT),
            *householder_pieces(dtype, a.rows, count, max(a.columns, q.columns)),
        ]
        return LinalgProblem(
            output=q_output,
            others=(r_output,),
            kernel=self.kernel,
            task=Task(dtype, a.batch, [a, q, Matrices.of(r_output)], pieces),
            matrix=a,
            traits={"mode": mode},
            vendor=vendor(partial(torch.linalg.qr, mode=mode), to, tensor),
        )


_cholesky = _Cholesky("cholesky", "cholesky", options=("upper",), has_vendor=True)
_qr = _QR("qr", "qr", options=("mode",), has_vendor=True)


@operation(gradient="factorisations.CHOLESKY")
def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """The triangle L with `A = L @ L.mH`, as `torch.linalg.cholesky`.

    Only that triangle of A is read. Raises `LinAlgError` unless each matrix is positive-definite.
    """
    return _cholesky.run((A,), (flag(_cholesky.name, "upper", upper),), out)


@operation(gradient="factorisations.QR")
def qr(
    A: Tensor, mode: str = "reduced", *, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """An orthogonal Q and an upper triangle R with `A = Q @ R`, as `torch.linalg.qr`."""
    mode = one_of(_qr.name, "mode", mode, ("reduced", "complete", "r"))
    return returns.linalg_qr(_qr.run((A,), (mode,), out))
