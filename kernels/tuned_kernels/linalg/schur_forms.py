"""Schur forms of a matrix and of a pair, with SciPy's signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.linalg.matrices import NONE, Matrices, one_of, require_matrices, result
from tuned_kernels.linalg.problem import LinalgProblem
from tuned_kernels.linalg.schur_problems import (
    Choice,
    Goal,
    Reduction,
    from_schur,
    require_pair,
    squares,
)
from tuned_kernels.linalg.template import LinalgOp, operation
from tuned_kernels.runtime.operands import Destination, Operand

_SORTS = {
    None: Choice.NONE,
    "lhp": Choice.LEFT_HALF,
    "rhp": Choice.RIGHT_HALF,
    "iuc": Choice.INSIDE_CIRCLE,
    "ouc": Choice.OUTSIDE_CIRCLE,
}


class _Schur(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (sort,) = require_matrices(self.name, *operands, square=True), options
        t, z = outputs = squares(to, tensor, 2)
        if sort:
            outputs.append(result(to.other(2), tensor, tensor.shape[:-2], torch.int64))
        return Reduction(
            self.name,
            tensor,
            Matrices.of(tensor),
            a_form=Matrices.of(t),
            z=Matrices.of(z),
            count=Matrices.of(outputs[2], 0) if sort else NONE,
            choice=_SORTS[sort],
        ).problem(*outputs)


class _QZ(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        first, second, both = require_pair(self.name, *operands)
        outputs = squares(to, both, 4)
        a, b, a_form, b_form, q, z = map(Matrices.of, (first, second, *outputs))
        return Reduction(self.name, both, a, b, a_form, b_form, q, z).problem(*outputs)


class _ComplexForm(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        t, z, both = require_pair(self.name, *operands)
        outputs = squares(to, both, 2, t.dtype.to_complex())
        return from_schur(self.name, Goal.COMPLEX_FORM, both, t, z, outputs)


_schur = _Schur("schur", "schur", operands=("a",), options=("sort",), has_windows=True)
_qz = _QZ("qz", "schur", operands=("A", "B"), has_windows=True)
_rsf2csf = _ComplexForm("rsf2csf", "from_schur", operands=("T", "Z"))


def _as_output(op: str, output: str, *operands: Any) -> tuple[Any, ...]:
    """The operands, made complex if the output is. The op refuses any that is no real matrix."""
    if one_of(op, "output", output, ("real", "complex", "r", "c")).startswith("r"):
        return operands
    reals = torch.float32, torch.float64
    return tuple(
        cast(x, torch.promote_types(x.dtype, torch.complex64))
        if isinstance(x, Tensor) and x.dtype in reals
        else x
        for x in operands
    )


@operation
def schur(
    a: Tensor,
    output: str = "real",
    lwork: int | None = None,
    overwrite_a: bool = False,
    sort: str | None = None,
    check_finite: bool = True,
) -> tuple[Tensor, ...]:
    """A triangle T and a unitary Z with `a = Z @ T @ Z.mH`, as `scipy.linalg.schur`.

    For a real matrix, T has a 2 × 2 block on its diagonal for each conjugate pair of eigenvalues,
    unless `output` is "complex". `sort` is "lhp", "rhp", "iuc" or "ouc": the eigenvalues in that
    half-plane, or inside or outside the unit circle, then come first, and a third result counts
    them. `lwork`, `overwrite_a` and `check_finite` have no effect. Raises `LinAlgError` if a matrix
    holds NaN or an infinity, or does not converge.
    """
    if sort is not None:
        one_of(_schur.name, "sort", sort, [each for each in _SORTS if each])
    return _schur.run(_as_output(_schur.name, output, a), (sort,))


@operation
def rsf2csf(T: Tensor, Z: Tensor, check_finite: bool = True) -> tuple[Tensor, Tensor]:
    """The complex Schur form of a real one, as `scipy.linalg.rsf2csf`.

    `check_finite` has no effect. Raises `LinAlgError` if T is no Schur form, or if a matrix holds
    NaN or an infinity.
    """
    return _rsf2csf.run((T, Z))


@operation
def qz(
    A: Tensor,
    B: Tensor,
    output: str = "real",
    lwork: int | None = None,
    sort: None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """AA, BB, Q and Z with `A = Q @ AA @ Z.mH` and `B = Q @ BB @ Z.mH`, as `scipy.linalg.qz`.

    Q and Z are unitary, AA is as the T of `schur`, and BB is a triangle whose diagonal is real and
    not negative. As in SciPy, `sort` must be None. `lwork`, `overwrite_a`, `overwrite_b` and
    `check_finite` have no effect. Raises `LinAlgError` as `schur` does.
    """
    if sort is not None:
        raise ValueError(f"{_qz.name}: sort is {sort!r}, and must be None, as in SciPy")
    return _qz.run(_as_output(_qz.name, output, A, B))
