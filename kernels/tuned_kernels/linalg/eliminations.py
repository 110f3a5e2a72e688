"""LU with partial pivoting, and what follows from it: solutions, inverses and determinants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.failures import Report, singular
from tuned_kernels.linalg.matrices import NONE, Matrices, require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Stages, Task, result_if
from tuned_kernels.linalg.sides import system
from tuned_kernels.linalg.template import LinalgOp, operation, returns, vendor
from tuned_kernels.runtime.arguments import u32
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo
from tuned_kernels.runtime.parsing import flag


@dataclass(frozen=True)
class _Elimination:
    """The operands of `lu.cu`."""

    report: Report
    a: Matrices
    b: Matrices = NONE
    x: Matrices = NONE
    factors: Matrices = NONE
    pivots: Matrices = NONE
    determinant: Matrices = NONE
    logarithm: Matrices = NONE
    may_swap: bool = True

    def task(self) -> Task:
        *_, rows, columns = self.report.tensor.shape
        dtype, x = self.report.tensor.dtype, self.x
        operands = (self.a, self.b, x, self.factors, self.pivots, self.determinant, self.logarithm)
        pieces = [
            Piece(dtype, rows, columns, result_if(self.factors.tensor)),
            Piece(torch.int32, min(rows, columns), role=result_if(self.pivots.tensor)),
            Piece(dtype, x.rows, x.columns, Role.RESULT),
            Piece(torch.int32, x.rows),
        ]
        batch = x.batch if x.tensor else self.a.batch
        return Task(dtype, batch, [self.report, *operands, u32(self.may_swap)], pieces)

    def problem(self, *outputs: TensorInfo, **fields: Any) -> LinalgProblem:
        return LinalgProblem(
            output=outputs[0],
            others=outputs[1:],
            kernel="lu",
            task=self.task(),
            matrix=self.a,
            sides=self.x.columns,
            **fields,
        )


def _factors(to: Destination, tensor: TensorInfo) -> tuple[TensorInfo, TensorInfo]:
    *batch, rows, columns = tensor.shape
    pivots = result(to.other(1), tensor, (*batch, min(rows, columns)), torch.int32)
    return result(to, tensor, tensor.shape, by_columns=True), pivots


class _Factor(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (pivot,) = require_matrices(self.name, *operands), options
        factors, pivots = _factors(to, tensor)
        work = _Elimination(
            Report(self.name, tensor, singular),
            Matrices.of(tensor),
            factors=Matrices.of(factors),
            pivots=Matrices.of(pivots, 1),
            may_swap=pivot,
        )
        theirs = vendor(torch.linalg.lu_factor, to, tensor) if pivot else None
        return work.problem(factors, pivots, vendor=theirs)


class _Inverse(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor = require_matrices(self.name, *operands, square=True)
        output = result(to, tensor, tensor.shape, by_columns=True)
        report = Report(self.name, tensor, singular)
        work = _Elimination(report, Matrices.of(tensor), x=Matrices.of(output))
        return work.problem(output, vendor=vendor(torch.linalg.inv, to, tensor))


class _Solve(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (left,) = require_matrices(self.name, operands[0], square=True), options
        a, b, x, output = system(self.name, tensor, operands[1], to, left=left, by_columns=left)
        work = _Elimination(Report(self.name, tensor, singular), a, b, x)
        assert b.tensor
        theirs = vendor(partial(torch.linalg.solve, left=left), to, tensor, b.tensor)
        is_reused = math.prod(a.batch) < math.prod(x.batch)
        stages = self._factor_once(work, output.slot + 1) if is_reused else None
        return work.problem(output, vendor=theirs, stages=stages)

    def _factor_once(self, work: _Elimination, scratch_slot: int) -> Stages:
        """A matrix that is broadcast over many systems is factored ahead of them all."""
        factors, pivots = _factors(Destination(self.name, scratch_slot, None), work.report.tensor)
        kept = replace(work, factors=Matrices.of(factors), pivots=Matrices.of(pivots, 1))
        tasks = replace(kept, b=NONE, x=NONE).task(), replace(kept, a=NONE).task()
        return Stages(tasks, (factors.span_bytes, pivots.span_bytes))


class _Determinant(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor = require_matrices(self.name, *operands, square=True)
        a = Matrices.of(tensor)
        outputs = [result(to, tensor, a.batch)]
        work = _Elimination(
            Report(self.name, tensor, None), a, determinant=Matrices.of(outputs[0], 0)
        )
        if self is _slogdet:
            outputs.append(result(to.other(1), tensor, a.batch, tensor.dtype.to_real()))
            work = replace(work, logarithm=Matrices.of(outputs[1], 0))
            return work.problem(*outputs, vendor=vendor(torch.linalg.slogdet, to, tensor))
        return work.problem(*outputs)


_lu_factor = _Factor("lu_factor", "lu", options=("pivot",), has_vendor=True)
_inv = _Inverse("inv", "lu", has_vendor=True)
_solve = _Solve("solve", "lu", operands=("A", "B"), options=("left",), has_vendor=True)
_det, _slogdet = _Determinant("det", "lu"), _Determinant("slogdet", "lu", has_vendor=True)


@operation(gradient="factorisations.LU_FACTOR")
def lu_factor(
    A: Tensor, *, pivot: bool = True, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """L and U in one matrix, and the rows' swaps counted from 1, as `torch.linalg.lu_factor`.

    Raises `LinAlgError` if a pivot is zero.
    """
    options = (flag(_lu_factor.name, "pivot", pivot),)
    return returns.linalg_lu_factor(_lu_factor.run((A,), options, out))


@operation(gradient="solvers.INV")
def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of each matrix, as `torch.linalg.inv`. Raises `LinAlgError` if one has none."""
    return _inv.run((A,), (), out)


@operation(gradient="solvers.SOLVE")
def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """The X with `A @ X = B`, or unless `left` with `X @ A = B`, as `torch.linalg.solve`.

    Raises `LinAlgError` if a matrix is singular.
    """
    return _solve.run((A, B), (flag(_solve.name, "left", left),), out)


@operation(gradient="solvers.DET")
def det(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The determinant of each matrix, as `torch.linalg.det`."""
    return _det.run((A,), (), out)


@operation(gradient="solvers.SLOGDET")
def slogdet(A: Tensor, *, out: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Each determinant's sign, and the logarithm of its size, as `torch.linalg.slogdet`."""
    return returns.linalg_slogdet(_slogdet.run((A,), (), out))
