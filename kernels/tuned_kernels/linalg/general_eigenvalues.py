"""The eigenvalues and eigenvectors of any square matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.linalg.matrices import Matrices, require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem
from tuned_kernels.linalg.schur_problems import Goal, Reduction, SchurStep, from_schur
from tuned_kernels.linalg.template import LinalgOp, operation, returns
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.operands import Destination, Operand
from tuned_kernels.runtime.parsing import detached


class _Eig(LinalgOp):
    """It goes on from A's Schur form. A is an operand so that the gradient reaches it."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        a, t, z = (require_matrices(self.name, each, square=True) for each in operands)
        dtype = a.dtype.to_complex()
        values = result(to, a, a.shape[:-1], dtype)
        vectors = result(to.other(1), a, a.shape, dtype, by_columns=True)
        return from_schur(self.name, Goal.EIGENVECTORS, a, t, z, (values, vectors))


class _Eigvals(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        a = require_matrices(self.name, *operands, square=True)
        values = result(to, a, a.shape[:-1], a.dtype.to_complex())
        work = Reduction(self.name, a, Matrices.of(a), values=Matrices.of(values, 1), scales=True)
        return work.problem(values)


_balanced_form = SchurStep("eig", scales=True)
_eig = _Eig("eig", "from_schur", operands=("A", "T", "Z"))
_eigvals = _Eigvals("eigvals", "schur", has_windows=True)


@operation(gradient="factorisations.EIG")
def eig(A: Tensor, *, out: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Complex eigenvalues, in no order, and eigenvectors of length 1, as `torch.linalg.eig`.

    Raises `LinAlgError` if a matrix holds NaN or an infinity, or does not converge.
    """
    return returns.linalg_eig(_eig.run((A, *_balanced_form.run((detached(A),))), (), out))


@operation(gradient=NoRules.COMPOSED)
def eigvals(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The eigenvalues of `eig` alone, as `torch.linalg.eigvals`."""
    if out is None and torch.is_grad_enabled() and getattr(A, "requires_grad", False):
        return eig(A)[0]  # Their gradient needs the vectors.
    return _eigvals.run((A,), (), out)
