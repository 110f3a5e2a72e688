"""The singular value decomposition. `least_squares.py` has the other ops on its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.failures import Report, unconverged
from tuned_kernels.linalg.matrices import (
    NONE,
    Matrices,
    one_of,
    require_matrices,
    result,
)
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Task, result_if
from tuned_kernels.linalg.template import (
    CELL,
    LinalgOp,
    householder_pieces,
    jacobi_pieces,
    operation,
    returns,
    vendor,
)
from tuned_kernels.linalg.vendor_svd import decompose
from tuned_kernels.runtime.arguments import f64, u32, u64
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
)
from tuned_kernels.runtime.parsing import flag


class Goal(IntEnum):
    """As in `singular_values.cuh`."""

    FACTORS = 0
    PSEUDO_INVERSE = 1
    LEAST_SQUARES = 2
    TRANSPOSED_LEAST_SQUARES = 3


@dataclass(frozen=True)
class Tolerance:
    number: float = 0
    tensor: Matrices = NONE


@dataclass(frozen=True)
class Decomposition:
    """The operands of `svd.cu`. `a` is the matrix of `tensor`, transposed if that is wide."""

    op: str
    tensor: TensorInfo
    goal: Goal
    u: Matrices = NONE
    values: Matrices = NONE
    wh: Matrices = NONE
    b: Matrices = NONE
    x: Matrices = NONE
    residuals: Matrices = NONE
    rank: Matrices = NONE
    absolute: Tolerance = Tolerance()
    relative: Tolerance = Tolerance()
    relative_yields: bool = False
    is_hermitian: bool = False
    balances: bool = False  # Scaling columns alike changes the values, but no full-rank solution.

    def problem(self, *outputs: TensorInfo, **fields: Any) -> LinalgProblem:
        a = Matrices.of(self.tensor).transposed(is_wide(self.tensor))
        operands = (
            *(Report(self.op, self.tensor, unconverged), a, self.u, self.values, self.wh),
            *(self.b, self.x, self.residuals, self.rank),
            *(self.absolute.tensor, f64(self.absolute.number)),
            *(self.relative.tensor, f64(self.relative.number)),
            *(u64(self.relative_yields), u32(self.is_hermitian), u32(self.goal)),
            u64(self.balances),
        )
        batch = self.x.batch if self.x.tensor else a.batch
        return LinalgProblem(
            output=outputs[0],
            others=outputs[1:],
            kernel="svd",
            task=Task(self.tensor.dtype, batch, operands, self._pieces(a)),
            matrix=a,
            sides=self.b.columns,
            **fields,
        )

    def _pieces(self, a: Matrices) -> list[Piece]:
        dtype, rows, n = self.tensor.dtype, a.rows, a.columns
        factor, width = result_if(self.goal is Goal.FACTORS), max(n, self.u.columns)
        square, lengths, order = (
            Piece(dtype, n, n),
            Piece(dtype.to_real(), n),
            Piece(torch.int32, n),
        )
        return [
            *(Piece(dtype, rows, n), Piece(dtype, rows, width, factor), Piece(dtype, n, n, factor)),
            *(square, square, lengths, lengths, order, lengths, order, CELL),
            *householder_pieces(dtype, rows, n, width),
            *jacobi_pieces(dtype, n),
            Piece(dtype, self.x.rows, self.x.columns, Role.RESULT),
            Piece(dtype, self.b.rows, self.b.columns),
            Piece(dtype, n, self.b.columns),
        ]


def is_wide(tensor: TensorInfo) -> bool:
    return tensor.shape[-2] < tensor.shape[-1]


def _by_vendor(matrices: Tensor, *, is_full: bool, report: Report) -> Any:
    report.raise_unless(matrices.isfinite().all((-2, -1)))
    return decompose(matrices, is_full=is_full)


class _Svd(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (is_full,) = require_matrices(self.name, *operands), options
        *batch, rows, columns = tensor.shape
        count = min(rows, columns)
        u = result(to, tensor, (*batch, rows, rows if is_full else count), by_columns=True)
        values = result(to.other(1), tensor, (*batch, count), tensor.dtype.to_real())
        shape = *batch, columns if is_full else count, columns
        vh = result(to.other(2), tensor, shape, by_columns=True)
        left, right = Matrices.of(u), Matrices.of(vh)
        if is_wide(tensor):
            left, right = right.transposed(), left.transposed()
        work = Decomposition(self.name, tensor, Goal.FACTORS, left, Matrices.of(values, 1), right)
        report = Report(self.name, tensor, unconverged)
        theirs = partial(_by_vendor, is_full=is_full, report=report)
        return work.problem(
            u, values, vh, traits={"full": is_full}, vendor=vendor(theirs, to, tensor)
        )


_svd = _Svd("svd", "svd", options=("full_matrices",), has_vendor=True)


@operation(gradient="factorisations.SVD")
def svd(
    A: Tensor,
    full_matrices: bool = True,
    *,
    driver: str | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """U, the descending S and Vh with `A = U @ diag(S) @ Vh`, as `torch.linalg.svd`.

    Every `driver` gives the same result. Raises `LinAlgError` if A holds NaN or an infinity.
    """
    if driver is not None:
        one_of(_svd.name, "driver", driver, ("gesvd", "gesvdj", "gesvda"))
    options = (flag(_svd.name, "full_matrices", full_matrices),)
    return returns.linalg_svd(_svd.run((A,), options, out))
