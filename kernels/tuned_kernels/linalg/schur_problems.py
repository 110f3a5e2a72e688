"""The problems of `schur.cu`, which finds a Schur form, and of `from_schur.cu`, which uses one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch

from tuned_kernels.linalg.failures import Report, unconverged
from tuned_kernels.linalg.matrices import NONE, Matrices, common_batch, require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Task
from tuned_kernels.linalg.template import LinalgOp
from tuned_kernels.linalg.variants import WINDOWS
from tuned_kernels.runtime.arguments import u32, u64
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_same_dtype,
    common_device,
)

_PROGRESS = Piece(torch.int64, 40, 1, Role.BLOCKED_ONLY)  # `Progress` in `windows.cuh`.
_CELLS = Piece(torch.int64, 7)
# `Cause` and then `SchurCause`, in `schur_common.cuh`.
_CAUSES = (
    "contains non-finite values",
    unconverged(1),
    "has eigenvalues that are too close to be reordered stably",
    "is no Schur form: T must be upper triangular, but for 2 × 2 blocks on its diagonal",
    "has no square root that is a function of it, or is within rounding of a matrix with none",
    "has no logarithm: it is singular, at least to working precision",
    "has a negative eigenvalue, so the result is complex. In a graph, pass a complex matrix.",
    "has a Schur form or a result that overflows its dtype",
    "has a repeated negative eigenvalue that rounding splits across the logarithm's branch cut",
)


class Choice(IntEnum):
    """The eigenvalues that go to the top of a Schur form, as in `reordering.cuh`."""

    NONE = 0
    LEFT_HALF = 1
    RIGHT_HALF = 2
    INSIDE_CIRCLE = 3
    OUTSIDE_CIRCLE = 4
    NOT_ZERO = 5


class Goal(IntEnum):
    """As in `from_schur.cu`."""

    COMPLEX_FORM = 0
    EIGENVECTORS = 1
    SQUARE_ROOT = 2
    LOGARITHM = 3


def _report(op: str, tensor: TensorInfo) -> Report:
    return Report(op, tensor, _explain, causes=len(_CAUSES))


def _explain(cause: int) -> str:
    return _CAUSES[cause]


def require_pair(op: str, *operands: Operand) -> tuple[TensorInfo, TensorInfo, TensorInfo]:
    """Two batches of square matrices, and a third that names both and has their common shape."""
    first, second = (require_matrices(op, each, square=True) for each in operands)
    check_same_dtype(op, second, first)
    common_device(op, (first, second))
    if first.shape[-1] != second.shape[-1]:
        raise RuntimeError(
            f"{op}: {first.name} has shape {list(first.shape)} and {second.name} has shape "
            f"{list(second.shape)}, and their matrices must be of one size"
        )
    shape = *common_batch(op, Matrices.of(first), Matrices.of(second)), *first.shape[-2:]
    return first, second, replace(first, name=f"({first.name}, {second.name})", shape=shape)


def squares(
    to: Destination, like: TensorInfo, count: int, dtype: torch.dtype | None = None
) -> list[TensorInfo]:
    """An op's first results, with the shape of `like`."""
    return [result(to.other(n), like, like.shape, dtype, by_columns=True) for n in range(count)]


@dataclass(frozen=True)
class Reduction:
    """The operands of `schur.cu`. `given` has the batch's shape, and the name for its errors."""

    op: str
    given: TensorInfo
    a: Matrices
    b: Matrices = NONE
    a_form: Matrices = NONE
    b_form: Matrices = NONE
    q: Matrices = NONE
    z: Matrices = NONE
    values: Matrices = NONE
    count: Matrices = NONE
    scales: bool = False  # Whether balancing scales too, after which z is not orthogonal.
    choice: Choice = Choice.NONE

    def problem(self, *outputs: TensorInfo) -> LinalgProblem:
        dtype, n, is_pair = self.given.dtype, self.a.rows, bool(self.b.tensor)
        operands = (
            *(_report(self.op, self.given), self.a, self.b, self.a_form, self.b_form),
            *(self.q, self.z, self.values, self.count, u32(self.scales), u32(self.choice)),
        )
        absent, window = Piece(dtype, 0, 0), Piece(dtype, 0, 0, Role.WINDOW)
        gathered = Piece(dtype, WINDOWS[-1], WINDOWS[-1], Role.BLOCKED_ONLY)
        pieces = [
            *(Piece(dtype, each.rows, each.rows) for each in (self.a, self.b, self.q, self.z)),
            *(Piece(dtype, n, 2), Piece(torch.int32, n, 3), _CELLS),
            *(window, *[window if is_pair else absent] * 2, window),
            *(gathered if is_pair else absent, gathered, _PROGRESS),
        ]
        return LinalgProblem(
            output=outputs[0],
            others=outputs[1:],
            kernel="schur",
            # A step rotates three lines, and more threads than this would only wait.
            task=Task(dtype, self.given.shape[:-2], operands, pieces, breadth=16 * n),
            matrix=self.a,
            traits={"pair": is_pair, "vectors": bool(self.z.tensor)},
        )


class SchurStep(LinalgOp):
    """The first of an operation's two ops, which gives T and Z."""

    def __init__(self, name: str, *, scales: bool = False, choice: Choice = Choice.NONE) -> None:
        super().__init__(f"{name}/schur", "schur", has_windows=True)
        self._scales, self._choice = scales, choice

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor = require_matrices(self.operation, *operands, square=True)
        t, z = squares(to, tensor, 2)
        return Reduction(
            self.operation,
            tensor,
            Matrices.of(tensor),
            a_form=Matrices.of(t),
            z=Matrices.of(z),
            scales=self._scales,
            choice=self._choice,
        ).problem(t, z)


def _planes(matrices: Matrices) -> tuple[Matrices, Matrices]:
    """`PlaneBatch` in `complex_form.cuh`."""
    tensor = matrices.tensor
    if tensor is None or not tensor.dtype.is_complex:
        return matrices, NONE
    strides = tuple(2 * each for each in tensor.strides)
    real = replace(tensor, dtype=tensor.dtype.to_real(), strides=strides, conj=False)
    imaginary = replace(real, neg=tensor.neg != tensor.conj)
    dims = len(tensor.shape) - len(matrices.batch)
    return Matrices.of(real, dims), replace(Matrices.of(imaginary, dims), offset=1)


def from_schur(
    op: str,
    goal: Goal,
    given: TensorInfo,
    t: TensorInfo,
    z: TensorInfo,
    outputs: Sequence[TensorInfo],
) -> LinalgProblem:
    """`given` is the matrix, which only its root and its logarithm read."""
    dtype, batch, n = t.dtype.to_complex(), given.shape[:-2], t.shape[-1]
    a = Matrices.of(given) if goal in (Goal.SQUARE_ROOT, Goal.LOGARITHM) else NONE
    first, second, *_ = (*(Matrices.of(x, len(x.shape) - len(batch)) for x in outputs), NONE)
    matrices = a, Matrices.of(t), Matrices.of(z), first, second
    planes = [plane for each in matrices for plane in _planes(each)]
    square, absent = Piece(dtype, n, n), Piece(dtype, 0, 0)
    pieces = [
        *(square, square, Piece(dtype, n), Piece(torch.int32, n), Piece(dtype, n, 2)),
        absent if goal is Goal.COMPLEX_FORM else square,
        square if goal is Goal.LOGARITHM else absent,
        _CELLS,
    ]
    return LinalgProblem(
        output=outputs[0],
        others=tuple(outputs[1:]),
        kernel="from_schur",
        task=Task(dtype, batch, [_report(op, given), *planes, u64(goal)], pieces),
        matrix=Matrices.of(t),
        traits={"goal": goal.name.lower()},
    )
