"""The singular value decomposition, and what it gives: pseudo-inverses and least squares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.linalg.failures import Report, unconverged
from tuned_kernels.linalg.matrices import (
    NONE,
    Matrices,
    common_batch,
    one_of,
    require_matrices,
    result,
)
from tuned_kernels.linalg.problem import LinalgProblem, Piece, Role, Task, result_if
from tuned_kernels.linalg.sides import system
from tuned_kernels.linalg.skeleton import (
    CELL,
    LinalgOp,
    householder_pieces,
    jacobi_pieces,
    operation,
    returns,
    vendor,
)
from tuned_kernels.runtime.arguments import f64, u32, u64
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    common_device,
    optional_tensor,
)
from tuned_kernels.runtime.parsing import flag, real

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


class _Goal(IntEnum):
    """As in `singular_values.cuh`."""

    FACTORS = 0
    PSEUDO_INVERSE = 1
    LEAST_SQUARES = 2
    TRANSPOSED_LEAST_SQUARES = 3


@dataclass(frozen=True)
class _Tolerance:
    number: float = 0
    tensor: Matrices = NONE


@dataclass(frozen=True)
class _Decomposition:
    """The operands of `svd.cu`. `a` is the matrix of `tensor`, transposed if that is wide."""

    op: str
    tensor: TensorInfo
    goal: _Goal
    u: Matrices = NONE
    values: Matrices = NONE
    wh: Matrices = NONE
    b: Matrices = NONE
    x: Matrices = NONE
    residuals: Matrices = NONE
    rank: Matrices = NONE
    absolute: _Tolerance = _Tolerance()
    relative: _Tolerance = _Tolerance()
    relative_yields: bool = False
    is_hermitian: bool = False
    balances: bool = False  # Scaling columns alike changes the values, but no full-rank solution.

    def problem(self, *outputs: TensorInfo, **fields: Any) -> LinalgProblem:
        a = Matrices.of(self.tensor).transposed(_is_wide(self.tensor))
        operands = (
            *(Report(self.op, self.tensor, unconverged), a, self.u, self.values, self.wh),
            *(self.b, self.x, self.residuals, self.rank),
            *(self.absolute.tensor, f64(self.absolute.number)),
            *(self.relative.tensor, f64(self.relative.number)),
            *(u64(self.relative_yields), u32(self.is_hermitian), u32(self.goal)),
            u64(self.balances),
        )
        batch = self.x.batch if self.x.tensor else a.batch
        return LinalgProblem(
            output=outputs[0],
            others=outputs[1:],
            kernel="svd",
            task=Task(self.tensor.dtype, batch, operands, self._pieces(a)),
            matrix=a,
            sides=self.b.columns,
            **fields,
        )

    def _pieces(self, a: Matrices) -> list[Piece]:
        dtype, rows, n = self.tensor.dtype, a.rows, a.columns
        factor, width = result_if(self.goal is _Goal.FACTORS), max(n, self.u.columns)
        square, lengths, order = (
            Piece(dtype, n, n),
            Piece(dtype.to_real(), n),
            Piece(torch.int32, n),
        )
        return [
            *(Piece(dtype, rows, n), Piece(dtype, rows, width, factor), Piece(dtype, n, n, factor)),
            *(square, square, lengths, lengths, order, lengths, order, CELL),
            *householder_pieces(dtype, rows, n, width),
            *jacobi_pieces(dtype, n),
            Piece(dtype, self.x.rows, self.x.columns, Role.RESULT),
            Piece(dtype, self.b.rows, self.b.columns),
            Piece(dtype, n, self.b.columns),
        ]


def _is_wide(tensor: TensorInfo) -> bool:
    return tensor.shape[-2] < tensor.shape[-1]


def _default_rtol(tensor: TensorInfo) -> float:
    return torch.finfo(tensor.dtype).eps * max(tensor.shape[-2:])


class _Svd(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (is_full,) = require_matrices(self.name, *operands), options
        *batch, rows, columns = tensor.shape
        count = min(rows, columns)
        u = result(to, tensor, (*batch, rows, rows if is_full else count), by_columns=True)
        values = result(to.other(1), tensor, (*batch, count), tensor.dtype.to_real())
        shape = *batch, columns if is_full else count, columns
        vh = result(to.other(2), tensor, shape, by_columns=True)
        left, right = Matrices.of(u), Matrices.of(vh)
        if _is_wide(tensor):
            left, right = right.transposed(), left.transposed()
        work = _Decomposition(self.name, tensor, _Goal.FACTORS, left, Matrices.of(values, 1), right)
        # torch's default driver stops well short of the bound.
        theirs = partial(torch.linalg.svd, full_matrices=is_full, driver="gesvd")
        return work.problem(
            u, values, vh, traits={"full": is_full}, vendor=vendor(theirs, to, tensor)
        )


class _PseudoInverse(LinalgOp):
    """A tolerance is an operand if it is a tensor, and otherwise an option."""

    optional = ("atol", "rtol")

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        atol, rtol, is_hermitian = options
        tensor = require_matrices(self.name, operands[0], square=is_hermitian)
        *batch, rows, columns = tensor.shape
        output = result(to, tensor, (*batch, columns, rows))
        absolute, relative = (self._per_matrix(tensor, each) for each in operands[1:])
        work = _Decomposition(
            self.name,
            tensor,
            _Goal.PSEUDO_INVERSE,
            x=Matrices.of(output).transposed(_is_wide(tensor)),
            absolute=_Tolerance(atol or 0, absolute),
            relative=_Tolerance(_default_rtol(tensor) if rtol is None else rtol, relative),
            relative_yields=rtol is None and not relative.tensor,
            is_hermitian=is_hermitian,
        )
        return work.problem(output)

    def _per_matrix(self, tensor: TensorInfo, operand: Operand) -> Matrices:
        if (given := optional_tensor(self.name, operand)) is None:
            return NONE
        common_device(self.name, (tensor, given))
        a, tolerance = Matrices.of(tensor), Matrices.of(given, 0)
        if common_batch(self.name, a, tolerance) != a.batch:
            raise RuntimeError(
                f"{self.name}: {given.name} has shape {list(given.shape)}, and must broadcast to "
                f"the batch of A, which is {list(a.batch)}"
            )
        return tolerance


class _LeastSquares(LinalgOp):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> LinalgProblem:
        tensor, (rcond, driver) = require_matrices(self.name, operands[0]), options
        a, b, x, solution = system(self.name, tensor, operands[1], to)
        real_dtype, outputs = tensor.dtype.to_real(), [solution]

        def optional(
            is_given: bool, shape: Sequence[int], dtype: torch.dtype, dims: int
        ) -> Matrices:
            """The next result, which is empty where the driver does not give it."""
            outputs.append(
                result(to.other(len(outputs)), tensor, shape if is_given else [0], dtype)
            )
            return Matrices.of(outputs[-1], dims) if is_given else NONE

        has_residuals = a.rows > a.columns and driver != "gelsy"
        residuals = optional(has_residuals, (*x.batch, b.columns), real_dtype, 1)
        rank = optional(driver != "gels", a.batch, torch.int64, 0)
        count = min(a.rows, a.columns)
        values = optional(driver not in ("gels", "gelsy"), (*a.batch, count), real_dtype, 1)
        if driver == "gels":  # It assumes full rank, however the columns are scaled.
            rcond = torch.finfo(tensor.dtype).eps ** 2
        elif rcond is not None and rcond < 0:
            rcond = torch.finfo(tensor.dtype).eps
        if not math.prod(x.batch):  # A has a rank even so.
            b = x = residuals = NONE
        work = _Decomposition(
            self.name,
            tensor,
            _Goal.TRANSPOSED_LEAST_SQUARES if _is_wide(tensor) else _Goal.LEAST_SQUARES,
            values=values,
            b=b,
            x=x,
            residuals=residuals,
            rank=rank,
            relative=_Tolerance(_default_rtol(tensor) if rcond is None else rcond),
            balances=driver == "gels",
        )
        return work.problem(*outputs)


_svd = _Svd("svd", "svd", options=("full_matrices",), has_vendor=True)
_pinv = _PseudoInverse(
    "pinv", "svd", operands=("A", "atol", "rtol"), options=("atol", "rtol", "hermitian")
)
_lstsq = _LeastSquares("lstsq", "svd", operands=("A", "B"), options=("rcond", "driver"))


@operation
def svd(
    A: Tensor,
    full_matrices: bool = True,
    *,
    driver: str | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """U, the descending S and Vh with `A = U @ diag(S) @ Vh`, as `torch.linalg.svd`.

    Every `driver` gives the same result. Raises `LinAlgError` if A holds NaN or an infinity.
    """
    if driver is not None:
        one_of(_svd.name, "driver", driver, ("gesvd", "gesvdj", "gesvda"))
    options = (flag(_svd.name, "full_matrices", full_matrices),)
    return returns.linalg_svd(_svd.run((A,), options, out))


def _tolerance(name: str, value: Any, A: Any) -> tuple[Tensor | None, float | None]:
    """A tensor in the real dtype of A, or a number, or neither."""
    if value is None:
        return None, None
    are_tensors = isinstance(value, Tensor) and isinstance(A, Tensor)
    if are_tensors and (value.ndim or value.is_cuda or not A.is_cuda):
        if value.is_complex():
            raise RuntimeError(f"{_pinv.name}: {name} is complex, and must be real")
        dtype = A.dtype.to_real()
        return value if value.dtype is dtype else cast(value, dtype), None
    return None, real(_pinv.name, name, value)


@operation
def pinv(
    A: Tensor,
    rcond: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The Moore-Penrose pseudo-inverse, as `torch.linalg.pinv`. `rcond` is an old name for `rtol`.

    Singular values up to `max(atol, rtol × the largest)` count as zero.
    """
    if rcond is not None and rtol is not None:
        raise TypeError(f"{_pinv.name}: rcond is an old name for rtol. Give only one of them.")
    atol_tensor, atol_number = _tolerance("atol", atol, A)
    rtol_tensor, rtol_number = _tolerance("rtol", rtol if rcond is None else rcond, A)
    options = atol_number, rtol_number, flag(_pinv.name, "hermitian", hermitian)
    return _pinv.run((A, atol_tensor, rtol_tensor), options, out)


@operation
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest X that minimises `‖A @ X - B‖`, as `torch.linalg.lstsq`.

    Beside it are the residuals, the rank and the singular values. A `driver` empties those that
    PyTorch's does not give.
    """
    if driver is not None:
        one_of(_lstsq.name, "driver", driver, _DRIVERS)
    options = None if rcond is None else real(_lstsq.name, "rcond", rcond), driver
    return returns.linalg_lstsq(_lstsq.run((A, B), options))
