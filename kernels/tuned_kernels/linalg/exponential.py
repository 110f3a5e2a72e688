"""The exponential of a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.matrices import Matrices, require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Task
from tuned_kernels.linalg.template import CELL, LinalgOp, operation
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.operands import Destination, Operand


class _Exponential(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor = require_matrices(self.name, *operands, square=True, takes=dtypes.INEXACT)
        a, output = Matrices.of(tensor), result(to, tensor, tensor.shape)
        computed = torch.promote_types(tensor.dtype, torch.float32)
        task = Task(
            tensor.dtype,
            a.batch,
            [a, Matrices.of(output)],
            [*[Piece(computed, a.rows, a.rows)] * 5, Piece(torch.float64, a.rows), CELL],
        )
        return LinalgProblem(output=output, kernel=self.kernel, task=task, matrix=a)


_matrix_exp = _Exponential("matrix_exp", "exponential")


@operation(gradient="solvers.MATRIX_EXP")
def matrix_exp(A: Tensor) -> Tensor:
    """The sum of `A^k / k!`, as `torch.linalg.matrix_exp`."""
    return _matrix_exp.run((A,))
