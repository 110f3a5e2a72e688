"""The incomplete factors `ilu0` and `ic0`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.arguments import Argument
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.sparse.entries import Entries
from tuned_kernels.sparse.matrix import CSR, Matrix, operation, vector
from tuned_kernels.sparse.steps import HERE, New, Step
from tuned_kernels.sparse.sweeps import THREADS, Sweep, Sweeping, SweepProblem, raise_failure
from tuned_kernels.sparse.systems import square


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


_ilu0 = Sweep("sparse.ilu0/factor", _Factoring(is_cholesky=False))
_ic0 = Sweep("sparse.ic0/factor", _Factoring(is_cholesky=True))
_mark_triangle = Step("sparse.ilu0/mark_triangle", "factor.cu")


class Factors(NamedTuple):
    L: Tensor
    U: Tensor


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
