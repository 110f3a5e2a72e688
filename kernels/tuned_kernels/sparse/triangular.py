"""`solve_triangular`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from tuned_kernels.elementwise import neg
from tuned_kernels.runtime.arguments import Argument, i64, u32
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.parsing import detached, flag
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.sparse.entries import by_rows
from tuned_kernels.sparse.gradients import Operator, Term
from tuned_kernels.sparse.matrix import operation, vector
from tuned_kernels.sparse.steps import HERE, strided
from tuned_kernels.sparse.sweeps import THREADS, Sweep, Sweeping, SweepProblem, raise_failure
from tuned_kernels.sparse.systems import check_right_side, square


class _Substitution(Sweeping):
    source = HERE / "substitute.cu"

    def cells(self, problem: SweepProblem) -> int:
        return problem.output.span_bytes // 4

    def kernel(self, problem: SweepProblem, sweep: Argument) -> tuple[str, list[Argument]]:
        values, given = problem.tensors[2:]
        typed = [problem.rows, vector(values), strided(given), strided(problem.output)]
        arguments = [*typed, sweep, i64(problem.width), *map(u32, problem.flags)]
        return instantiate("substitute", THREADS, *typed), arguments


substitute = Sweep("sparse.solve_triangular", _Substitution())


@dataclass(frozen=True, kw_only=True)
class _TriangularInverse(Operator):
    """`is_upper` is of `matrix`, before any transposing."""

    is_upper: bool
    is_unit: bool
    is_checked: bool

    @property
    def diagonals(self) -> tuple[int, int]:
        nearest, side = int(self.is_unit), self.matrix.form.rows
        return (nearest, side) if self.is_upper else (-side, -nearest)

    def adjoint(self) -> Self:
        return replace(super().adjoint(), is_checked=False)  # It has the same pivots.

    def apply(self, dense: Tensor) -> Tensor:
        flags = self.is_upper != self.is_transposed, self.is_unit
        solution, failure = substitute(by_rows(self.oriented), dense, flags=flags)
        if self.is_checked:
            raise_failure(self.matrix.form, failure)
        return solution

    def terms(self, dense: Tensor, result: Tensor, grad: Tensor, of_dense: Tensor) -> list[Term]:
        return [(neg(of_dense), result)]


@operation(gradient=NoRules.COMPOSED)
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, unitriangular: bool = False, check_errors: bool = True
) -> Tensor:
    """The X of `A @ X = B`, for a dense vector or matrix B, as `torch.linalg.solve_triangular`.

    Entries outside the triangle are ignored. A zero pivot raises `torch.linalg.LinAlgError`, with
    its row. Without `check_errors` it gives infinities or NaN, and the call does not wait.
    """
    op = "sparse.solve_triangular"
    matrix = square(op, A, has_gradient=True)
    check_right_side(matrix, "B", detached(B), (1, 2))
    inverse = _TriangularInverse(
        matrix=matrix,
        is_upper=flag(op, "upper", upper),
        is_unit=flag(op, "unitriangular", unitriangular),
        is_checked=flag(op, "check_errors", check_errors),
    )
    return inverse(B, A)
