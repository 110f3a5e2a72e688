"""`solve_triangular`, and the incomplete factors `ilu0` and `ic0`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tuned_kernels.elementwise import neg
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.arguments import Argument, i64, u32
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.parsing import detached, flag
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.sparse.entries import Entries, by_rows
from tuned_kernels.sparse.gradients import Operator, Term
from tuned_kernels.sparse.matrix import CSR, Matrix, check_dense, operation, vector
from tuned_kernels.sparse.steps import HERE, New, Step, strided
from tuned_kernels.sparse.sweeps import (
    SOLVED,
    THREADS,
    Sweep,
    Sweeping,
    SweepProblem,
    raise_failure,
)


class _Substitution(Sweeping):
    source = HERE / "substitute.cu"

    def cells(self, problem: SweepProblem) -> int:
        return problem.output.span_bytes // 4

    def kernel(self, problem: SweepProblem, sweep: Argument) -> tuple[str, list[Argument]]:
        values, given = problem.tensors[2:]
        typed = [problem.rows, vector(values), strided(given), strided(problem.output)]
        arguments = [*typed, sweep, i64(problem.width), *map(u32, problem.flags)]
        return instantiate("substitute", THREADS, *typed), arguments


class _Factoring(Sweeping):
    source = HERE / "factor.cu"

    def __init__(self, *, is_cholesky: bool) -> None:
        self._is_cholesky = is_cholesky

    def cells(self, problem: SweepProblem) -> int:
        return problem.form.rows

    def kernel(self, problem: SweepProblem, sweep: Argument) -> tuple[str, list[Argument]]:
        typed = [problem.rows, vector(problem.tensors[2])]
        name = instantiate("factor", THREADS, self._is_cholesky, *typed)
        return name, [*typed, vector(problem.output), sweep]


substitute = Sweep("sparse.solve_triangular", _Substitution())
_ilu0 = Sweep("sparse.ilu0/factor", _Factoring(is_cholesky=False))
_ic0 = Sweep("sparse.ic0/factor", _Factoring(is_cholesky=True))
_mark_triangle = Step("sparse.ilu0/mark_triangle", "factor.cu")


class Factors(NamedTuple):
    L: Tensor
    U: Tensor


def square(op: str, tensor: Tensor, *, has_gradient: bool = False) -> Matrix:
    matrix = Matrix.of(op, "A", tensor, SOLVED, has_gradient=has_gradient)
    matrix.require_square()
    return matrix


def check_right_side(matrix: Matrix, name: str, tensor: Tensor, ranks: tuple[int, ...]) -> None:
    op = matrix.form.op
    check_dense(op, name, tensor, ranks)
    matrix.check_partner(name, tensor)
    if len(tensor) != matrix.form.rows:
        raise RuntimeError(
            f"{op}: {name} has shape {list(tensor.shape)}, and must have the {matrix.form.rows} "
            "rows of A"
        )


def _triangle(entries: Entries, *, upper: bool, unit: bool = False) -> Entries:
    count, arguments = len(entries.keys), (*entries[1:], entries.column_bits, int(upper), int(unit))
    results = New(torch.bool, (count,)), New(entries.values.dtype, (count,))
    marks, values = _mark_triangle(count, arguments, *results)
    return entries._replace(values=values).only(marks)


def lu_factors(matrix: Matrix) -> tuple[Matrix, Matrix]:
    entries, how = Entries.of(matrix), (matrix.form, matrix.index_dtype)
    values, failure = _ilu0(entries.as_rows(*how))
    raise_failure(matrix.form, failure)
    both = entries._replace(values=values)
    lower, upper = _triangle(both, upper=False, unit=True), _triangle(both, upper=True)
    return lower.as_rows(*how), upper.as_rows(*how)


def cholesky_factor(matrix: Matrix) -> Matrix:
    lower = _triangle(Entries.of(matrix), upper=False).as_rows(matrix.form, matrix.index_dtype)
    values, failure = _ic0(lower)
    raise_failure(matrix.form, failure, "is zero or negative")
    return lower._replace(values=values)


def _as_tensor(rows: Matrix) -> Tensor:
    return sparsity.assemble(CSR, rows.shape, *rows.pattern[1:], rows.values)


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


@operation
def ilu0(A: Tensor) -> Factors:
    """CSR factors L and U within the pattern of A, whose product equals A on that pattern.

    L has ones on its diagonal. There is no pivoting: a pivot that is zero, or that A does not
    store, raises `torch.linalg.LinAlgError`, with its row.
    """
    return Factors(*map(_as_tensor, lu_factors(square("sparse.ilu0", A))))


@operation
def ic0(A: Tensor) -> Tensor:
    """A CSR factor L in the pattern of A's lower triangle, on which `L @ L.mH` equals A.

    The upper triangle is ignored. A pivot that is not positive raises `torch.linalg.LinAlgError`,
    with its row.
    """
    return _as_tensor(cholesky_factor(square("sparse.ic0", A)))
