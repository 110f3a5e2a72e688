"""The principal square root and logarithm of a matrix, by way of its Schur form."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.matrices import require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem
from tuned_kernels.linalg.schur_problems import Choice, Goal, SchurStep, from_schur
from tuned_kernels.linalg.template import LinalgOp, operation
from tuned_kernels.runtime.operands import Destination, Operand


class _Function(LinalgOp):
    def __init__(self, name: str, goal: Goal, choice: Choice = Choice.NONE) -> None:
        super().__init__(name, "from_schur", operands=("A", "T", "Z"), options=("is_complex",))
        self._goal, self._schur = goal, SchurStep(name, choice=choice)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        a, t, z = (require_matrices(self.name, each, square=True) for each in operands)
        (is_complex,) = options
        output = result(to, a, a.shape, a.dtype.to_complex() if is_complex else a.dtype)
        return from_schur(self.name, self._goal, a, t, z, (output,))

    def of(self, matrices: Tensor) -> Tensor:
        """It is real if it can be. The kernel finds out before it does any work."""
        operands = matrices, *self._schur.run((matrices,))
        if not matrices.is_complex():
            with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                return self.run(operands, (False,))
        return self.run(operands, (True,))


# The recurrence gives a singular matrix its principal root only if the zeros lie together.
_sqrtm = _Function("sqrtm", Goal.SQUARE_ROOT, Choice.NOT_ZERO)
_logm = _Function("logm", Goal.LOGARITHM)


@operation
def sqrtm(A: Tensor) -> Tensor:
    """The principal X with `X @ X = A`, as `scipy.linalg.sqrtm`.

    For real A it is real, unless a matrix has a negative eigenvalue. Raises `LinAlgError` if a
    matrix has no such root, or holds NaN or an infinity.
    """
    return _sqrtm.of(A)


@operation
def logm(A: Tensor) -> Tensor:
    """The principal X with `matrix_exp(X) = A`, as `scipy.linalg.logm`.

    For real A it is real, unless a matrix has a negative eigenvalue. Raises `LinAlgError` if a
    matrix is singular to working precision, has a repeated negative eigenvalue that rounding
    splits, or holds NaN or an infinity.
    """
    return _logm.of(A)
