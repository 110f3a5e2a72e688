"""Systems whose matrix is a triangle or a band."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.failures import Report, singular, zero_on_diagonal
from tuned_kernels.linalg.matrices import require_matrices
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Task
from tuned_kernels.linalg.sides import system
from tuned_kernels.linalg.template import LinalgOp, operation, vendor
from tuned_kernels.linalg.variants import Tridiagonal
from tuned_kernels.runtime.arguments import u32
from tuned_kernels.runtime.operands import Destination, Operand
from tuned_kernels.runtime.parsing import flag, integers


def _by_vendor(report: Report, A: Tensor, B: Tensor, **options: bool) -> Tensor:
    """cuBLAS divides by a zero. The diagonal's check comes back while the solution is found."""
    if not report.explain:
        return torch.linalg.solve_triangular(A, B, **options)
    is_sound = A.diagonal(0, -2, -1).all(-1).to("cpu", non_blocking=True)
    checked = torch.cuda.current_stream(A.device).record_event()
    solution = torch.linalg.solve_triangular(A, B, **options)
    checked.synchronize()
    report.raise_unless(is_sound)
    return solution


class _Triangular(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor = require_matrices(self.name, operands[0], square=True)
        upper, left, is_unit = options
        a, b, x, output = system(self.name, tensor, operands[1], to, left=left, takes_vectors=False)
        if upper == left:  # An upper triangle, or the transpose of a lower one.
            a, b, x = a.reversed(), b.upside_down(), x.upside_down()
        report = Report(self.name, tensor, None if is_unit else zero_on_diagonal)
        task = Task(
            tensor.dtype,
            x.batch,
            [report, a, b, x, u32(is_unit)],
            [Piece(tensor.dtype, x.rows, x.columns, Role.RESULT)],
        )
        assert b.tensor
        theirs = partial(_by_vendor, report, upper=upper, left=left, unitriangular=is_unit)
        return LinalgProblem(
            output=output,
            kernel=self.kernel,
            task=task,
            matrix=a,
            sides=x.columns,
            vendor=vendor(theirs, to, tensor, b.tensor),
        )


class _Banded(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (widths,) = require_matrices(self.name, operands[0]), options
        if len(widths) != 2 or min(widths) < 0:
            raise ValueError(
                f"{self.name}: l_and_u is {widths}, and must be two counts of diagonals: those "
                "below the main one, and those above it"
            )
        (lower, upper), (*_, diagonals, n) = widths, tensor.shape
        if diagonals != lower + upper + 1:
            raise ValueError(
                f"{self.name}: ab of shape {list(tensor.shape)} has {diagonals} diagonals, and "
                f"l_and_u = {widths} needs {lower + upper + 1}"
            )
        band, b, x, output = system(self.name, tensor, operands[1], to, equations=n)
        task = Task(
            tensor.dtype,
            x.batch,
            [Report(self.name, tensor, singular), band, b, x, u32(lower)],
            [
                Piece(tensor.dtype, diagonals + lower, n),
                Piece(tensor.dtype, n, x.columns, Role.RESULT),
            ],
            breadth=(lower + 1) * (diagonals + x.columns),
        )
        return LinalgProblem(
            output=output,
            kernel=self.kernel,
            task=task,
            matrix=band,
            sides=x.columns,
            traits={"tridiagonal": widths == (1, 1)},
        )


_triangular = _Triangular(
    "solve_triangular",
    "triangular",
    operands=("A", "B"),
    options=("upper", "left", "unitriangular"),
    has_vendor=True,
)
_banded = _Banded(
    "solve_banded", "banded", operands=("ab", "b"), options=("l_and_u",), special=[Tridiagonal()]
)


@operation(gradient="solvers.SOLVE_TRIANGULAR")
def solve_triangular(
    A: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`solve` for one triangle of A, as `torch.linalg.solve_triangular`.

    Raises `LinAlgError` if its diagonal holds a zero, unless that is taken to hold ones.
    """
    name = _triangular.name
    options = (
        flag(name, "upper", upper),
        flag(name, "left", left),
        flag(name, "unitriangular", unitriangular),
    )
    return _triangular.run((A, B), options, out)


@operation
def solve_banded(
    l_and_u: Sequence[int], ab: Tensor, b: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`solve` for a matrix with l diagonals below its main one and u above, as SciPy's.

    `ab[..., u + i - j, j]` holds element (i, j). Raises `LinAlgError` if a matrix is singular.
    """
    return _banded.run((ab, b), (integers(_banded.name, "l_and_u", l_and_u),), out)
