"""`splu`, `qr`, `spsolve` and `lstsq`: the public side of `multifrontal/`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy
import torch
from torch import Tensor

from tuned_kernels import elementwise
from tuned_kernels.layout import full
from tuned_kernels.runtime.arguments import f64
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.parsing import detached, flag, real
from tuned_kernels.runtime.public import between_graphs
from tuned_kernels.runtime.sources import WARP
from tuned_kernels.sparse.entries import KEY, Entries, bits_for, marked, take
from tuned_kernels.sparse.gradients import Operator, Term, needs_gradient
from tuned_kernels.sparse.matrix import CSR, Matrix, operation
from tuned_kernels.sparse.multifrontal import numeric
from tuned_kernels.sparse.multifrontal.numeric import Numbers, Pass
from tuned_kernels.sparse.multifrontal.structure import (
    ELIMINATION,
    REFLECTION,
    Method,
    Structure,
    keys_on_host,
)
from tuned_kernels.sparse.multiply import Product
from tuned_kernels.sparse.steps import New, Step
from tuned_kernels.sparse.systems import SOLVED, check_right_side, square

Trans = Literal["N", "T", "H"]

_find_floors = Step("sparse.qr/find_floors", "multifrontal/triangle.cu")
_mark_upper = Step("sparse.qr/mark_upper", "multifrontal/triangle.cu")
_list_upper = Step("sparse.qr/list_upper", "multifrontal/triangle.cu")


@dataclass(frozen=True, kw_only=True)
class _Inverse(Operator):
    """The inverse of M, or its pseudoinverse."""

    structure: Structure
    numbers: Numbers

    @property
    def applies_conjugate(self) -> bool:
        return self.is_transposed != self.structure.is_transposed

    def apply(self, dense: Tensor) -> Tensor:
        if self.applies_conjugate:
            return self.passed(dense, "substitute_adjoint", "eliminate_adjoint")
        return self.passed(dense, "eliminate", "substitute")

    def passed(self, dense: Tensor, *passes: Pass) -> Tensor:
        rows, columns = self.structure.shape
        length = rows if passes[-1] == "eliminate_adjoint" else columns
        if not columns:
            return full((length, *dense.shape[1:]), 0, dtype=dense.dtype, device=dense.device)
        for each in passes:
            dense = numeric.run_pass(self.structure, self.numbers, each, dense)
        # Stretching adds unknowns. A view of the others could not be written under autograd.
        return dense if len(dense) == length else elementwise.cast(dense[:length], dense.dtype)

    def terms(self, dense: Tensor, result: Tensor, grad: Tensor, of_dense: Tensor) -> list[Term]:
        """Golub and Pereyra's derivative of the pseudoinverse, at full rank."""
        times = Product(
            matrix=self.matrix, is_transposed=self.is_transposed, is_conjugated=self.is_conjugated
        )
        terms = [(elementwise.neg(of_dense), result)]
        if len(dense) > len(result):
            terms.append((elementwise.sub(dense, times(result)), self(of_dense)))
        elif len(dense) < len(result):
            unreached = elementwise.sub(grad, times.adjoint()(of_dense))
            terms.append((self.adjoint()(result), unreached))
        return terms


class _Factors:
    """What LU and QR have in common. A wide matrix is factored as its transpose."""

    def __init__(
        self, A: Tensor, matrix: Matrix, method: Method | Structure, rtol: float | None = None
    ) -> None:
        is_wide = matrix.form.rows < matrix.form.columns
        entries = Entries.of(matrix.transposed() if is_wide else matrix)
        if isinstance(method, Method):
            structure = Structure.of(matrix.form, is_wide, method, entries)
        elif numpy.array_equal(keys_on_host(entries), method.keys):
            structure = method
        else:
            raise RuntimeError(
                f"{matrix.form.op}: A must have its entries in the {len(method.keys):,} places of "
                f"the matrix that was factored, and has them in {len(entries.keys):,} that differ. "
                "Store zeros in those that it lacks, or factor it anew."
            )
        floors = None if rtol is None else _floors(structure, entries.values, rtol)
        numbers = numeric.factor(structure, entries.values, floors)
        self._source, self._rtol = A if needs_gradient(A) else None, rtol
        if self._source is not None:  # The gradient is that at these values, whatever A holds then.
            matrix = matrix._replace(values=take(matrix.values, None))
        self._inverse = _Inverse(matrix=matrix, structure=structure, numbers=numbers)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix."""
        return self._inverse.matrix.shape

    @property
    def nnz(self) -> int:
        """How many numbers the two factors store, with the zeros in their dense blocks."""
        return self._inverse.structure.sizes.stored

    @between_graphs
    def solve(self, B: Tensor, trans: Trans = "N") -> Tensor:
        """The X of `A @ X = B`, for a dense vector or matrix B. It does not wait for the GPU.

        With `trans="T"` or `"H"` it solves with `A.T` or `A.mH`. From QR it is as `lstsq` gives it.
        """
        inverse = self._inverse
        if trans not in ("N", "T", "H"):
            raise ValueError(
                f'{inverse.matrix.form.op}: trans is {trans!r}, and must be "N", "T" or "H"'
            )
        check_right_side(inverse.matrix, "B", detached(B), (1, 2), dim=trans != "N")
        inverse = replace(inverse, is_transposed=trans != "N", is_conjugated=trans == "H")
        return inverse(B, self._source)

    @between_graphs
    def refactor(self, A: Tensor) -> Self:
        """The factors of another matrix with the same pattern, without its analysis on the host.

        Pivots are chosen afresh, and these factors stay valid.
        """
        earlier = self._inverse.matrix
        matrix = Matrix.of(earlier.form.op, "A", A, SOLVED, has_gradient=True)
        if (matrix.shape, A.device) != (earlier.shape, earlier.values.device):
            raise RuntimeError(
                f"{matrix.form.op}: A has shape {list(A.shape)} on {A.device}, and must have shape "
                f"{list(earlier.shape)} on {earlier.values.device} as the factored matrix has"
            )
        return type(self)(A, matrix, self._inverse.structure, self._rtol)

    def __repr__(self) -> str:
        values = self._inverse.numbers.stored
        return (
            f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz}, dtype={values.dtype}, "
            f"device='{values.device}')"
        )


class LU(_Factors):
    """The factors that `splu` returns."""


class QR(_Factors):
    """The factors that `qr` returns: `A[:, permutation]` is `Q @ R`."""

    @property
    @between_graphs
    def permutation(self) -> Tensor:
        """The order of the columns, as int64."""
        return elementwise.cast(self._inverse.structure.tables.column_order, torch.int64)

    @property
    @between_graphs
    def R(self) -> Tensor:
        """The square upper triangle as CSR, without its zeros. Each use makes it anew."""
        self._refuse_gradient("R", None)
        inverse, side = self._inverse, self.shape[1]
        stored, tables = inverse.numbers.stored, inverse.structure.tables
        fronts, count = (tables.fronts, tables.front_columns), len(stored)
        kept = marked(_mark_upper(count, (*fronts, stored), New(torch.bool, (count,))))
        keys = _list_upper(len(kept), (*fronts, kept, bits_for(side)), New(KEY, (len(kept),)))
        entries = Entries((side, side), keys, take(stored, kept)).sorted()
        return entries.tensor(inverse.matrix.form._replace(layout=CSR), inverse.matrix.index_dtype)

    @between_graphs
    def apply_q(self, B: Tensor, *, adjoint: bool = False) -> Tensor:
        """`Q @ B`, or `Q.mH @ B`. Q has the shape of A and is dense, so it is never formed."""
        matrix = self._inverse.matrix
        adjoint = flag(matrix.form.op, "adjoint", adjoint)
        check_right_side(matrix, "B", detached(B), (1, 2), dim=not adjoint)
        self._refuse_gradient("apply_q", B)
        return self._inverse.passed(B, "eliminate" if adjoint else "eliminate_adjoint")

    def _refuse_gradient(self, member: str, B: Tensor | None) -> None:
        if needs_gradient(self._source, B):
            raise RuntimeError(
                f"sparse.qr: {'B' if needs_gradient(B) else 'A'} requires grad, and {member} has "
                "no backward. Detach it, or use torch.no_grad()."
            )


def _floors(structure: Structure, values: Tensor, rtol: float) -> Tensor:
    """Rounding leaves some epsilons of a dependent column, and more of a longer one."""
    (rows, columns), tables = structure.shape, structure.tables
    if math.isnan(rtol):
        rtol = (16 + 2 * math.sqrt(rows)) * torch.finfo(values.dtype).eps
    arguments = tables.column_pointers, tables.column_sources, values, f64(rtol)
    return _find_floors(columns * WARP, arguments, New(values.dtype.to_real(), (columns,)))


def _tolerance(op: str, rtol: float | None) -> float:
    """NaN stands for the default, which depends on the dtype."""
    if rtol is not None and not 0 <= real(op, "rtol", rtol) < 1:
        raise ValueError(f"{op}: rtol is {rtol}, and must be at least 0 and less than 1")
    return math.nan if rtol is None else float(rtol)


@operation(gradient=NoRules.COMPOSED)
def splu(A: Tensor) -> LU:
    """The LU factors of a square matrix, with partial pivoting and an order that reduces fill.

    They have `solve(B, trans="N")`, and `refactor(A)` for new values in the same pattern. A
    singular matrix raises `torch.linalg.LinAlgError`, and fill that cannot fit raises
    `torch.OutOfMemoryError`.
    """
    return LU(A, square("sparse.splu", A, has_gradient=True), ELIMINATION)


@operation(gradient=NoRules.COMPOSED)
def spsolve(A: Tensor, B: Tensor) -> Tensor:
    """The X of `A @ X = B`, for a square A and a dense vector or matrix B: `splu(A).solve(B)`."""
    matrix = square("sparse.spsolve", A, has_gradient=True)
    check_right_side(matrix, "B", detached(B), (1, 2))
    return LU(A, matrix, ELIMINATION).solve(B)


@operation(gradient=NoRules.COMPOSED)
def qr(A: Tensor, *, rtol: float | None = None) -> QR:
    """The QR factors of a matrix with independent columns, in an order that reduces fill.

    They have `solve` and `refactor` as those of `splu` do, and `R`, `permutation` and `apply_q`. A
    column that lies within `rtol` times its length of the span of those before it raises
    `torch.linalg.LinAlgError`. By default that is `16 + 2 * sqrt(rows)` epsilons.
    """
    matrix = Matrix.of("sparse.qr", "A", A, SOLVED, has_gradient=True)
    if matrix.form.rows < matrix.form.columns:
        raise RuntimeError(
            f"sparse.qr: A has shape {list(A.shape)}, and must have at least as many rows as "
            'columns. Factor its transpose and solve with trans="T", or use sparse.lstsq.'
        )
    return QR(A, matrix, REFLECTION, _tolerance("sparse.qr", rtol))


@operation(gradient=NoRules.COMPOSED)
def lstsq(A: Tensor, B: Tensor, *, rtol: float | None = None) -> Tensor:
    """The X that brings `A @ X` nearest to B, by QR. For a wide A it is the shortest solution.

    A must have full rank, to within `rtol` as in `qr`.
    """
    matrix = Matrix.of("sparse.lstsq", "A", A, SOLVED, has_gradient=True)
    check_right_side(matrix, "B", detached(B), (1, 2))
    return QR(A, matrix, REFLECTION, _tolerance("sparse.lstsq", rtol)).solve(B)
