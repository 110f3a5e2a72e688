"""What the singular value decomposition gives: pseudo-inverses and least squares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.linalg.matrices import (
    NONE,
    Matrices,
    common_batch,
    one_of,
    require_matrices,
    result,
)
from tuned_kernels.linalg.problem import LinalgProblem
from tuned_kernels.linalg.sides import system
from tuned_kernels.linalg.singular_values import Decomposition, Goal, Tolerance, is_wide
from tuned_kernels.linalg.template import (
    LinalgOp,
    operation,
    returns,
)
from tuned_kernels.linalg.widening import Widening
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    common_device,
    optional_tensor,
)
from tuned_kernels.runtime.parsing import flag, real

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")
# Up to this side, the sums of a decomposition move a singular value by an epsilon or two of the
# largest. Beyond it their error grows, and would pass for data under the default cutoff.
_LONGEST_SINGLE_SIDE = 32
# Several times what rounding the elements of a matrix does to a singular value, at any size.
_SINGLE_EPSILONS = 8


def _is_single(tensor: TensorInfo) -> bool:
    return tensor.dtype.to_real() is torch.float32


def _default_rtol(tensor: TensorInfo) -> float:
    """PyTorch's grows with the longer side, and in single precision soon reaches real data."""
    side = max(tensor.shape[-2:])
    epsilons = min(side, _SINGLE_EPSILONS) if _is_single(tensor) else side
    return torch.finfo(tensor.dtype).eps * epsilons


def _widening(tensor: TensorInfo, outputs: Sequence[TensorInfo], *, is_default: bool) -> Widening:
    is_long = max(tensor.shape[-2:]) > _LONGEST_SINGLE_SIDE
    return Widening(outputs[0].slot + len(outputs), is_default and is_long and _is_single(tensor))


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
        has_no_rtol = rtol is None and not relative.tensor
        wide = _widening(tensor, [output], is_default=has_no_rtol and not (atol and atol > 0))
        work = Decomposition(
            self.name,
            wide.tensor(tensor),
            Goal.PSEUDO_INVERSE,
            x=Matrices.of(wide.tensor(output, is_result=True)).transposed(is_wide(tensor)),
            absolute=Tolerance(atol or 0, wide.matrices(absolute)),
            relative=Tolerance(_default_rtol(tensor) if rtol is None else rtol, relative),
            relative_yields=has_no_rtol,
            is_hermitian=is_hermitian,
        )
        return wide.around(work.problem(output))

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
        wide = _widening(tensor, outputs, is_default=rcond is None)
        work = Decomposition(
            self.name,
            wide.tensor(tensor),
            Goal.TRANSPOSED_LEAST_SQUARES if is_wide(tensor) else Goal.LEAST_SQUARES,
            values=wide.matrices(values, is_result=True),
            b=wide.matrices(b),
            x=wide.matrices(x, is_result=True),
            residuals=wide.matrices(residuals, is_result=True),
            rank=rank,
            relative=Tolerance(_default_rtol(tensor) if rcond is None else rcond),
            balances=driver == "gels",
        )
        return wide.around(work.problem(*outputs))


_pinv = _PseudoInverse(
    "pinv",
    "svd",
    operands=("A", "atol", "rtol"),
    options=("atol", "rtol", "hermitian"),
    widens=True,
)
_lstsq = _LeastSquares(
    "lstsq", "svd", operands=("A", "B"), options=("rcond", "driver"), widens=True
)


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


@operation(gradient="solvers.PINV")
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

    Singular values up to `max(atol, rtol × the largest)` count as zero. With neither given, `rtol`
    is the default of `lstsq`'s `rcond`.
    """
    if rcond is not None and rtol is not None:
        raise TypeError(f"{_pinv.name}: rcond is an old name for rtol. Give only one of them.")
    atol_tensor, atol_number = _tolerance("atol", atol, A)
    rtol_tensor, rtol_number = _tolerance("rtol", rtol if rcond is None else rcond, A)
    options = atol_number, rtol_number, flag(_pinv.name, "hermitian", hermitian)
    return _pinv.run((A, atol_tensor, rtol_tensor), options, out)


@operation(gradient="solvers.LSTSQ")
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest X that minimises `‖A @ X - B‖`, as `torch.linalg.lstsq`.

    Beside it are the residuals, the rank and the singular values. A `driver` empties those that
    PyTorch's does not give. Singular values up to `rcond` × the largest count as zero. By default
    that is eps × max(m, n), but in single precision at most 8 × eps.
    """
    if driver is not None:
        one_of(_lstsq.name, "driver", driver, _DRIVERS)
    options = None if rcond is None else real(_lstsq.name, "rcond", rcond), driver
    return returns.linalg_lstsq(_lstsq.run((A, B), options))
