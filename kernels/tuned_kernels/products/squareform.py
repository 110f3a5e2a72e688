"""`squareform`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes, faults
from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, bounds, compound, f64
from tuned_kernels.runtime.backends.cuda.faults import awaited_fault
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, Out, TensorInfo, require_tensor
from tuned_kernels.runtime.parsing import flag
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant


def _not_restored(number: int, side: int) -> Exception:
    row, column = divmod(number, side)
    fault = f"input must be symmetric, and [{row}, {column}] differs from [{column}, {row}]"
    if row == column:
        fault = f"input must have zeros on its diagonal, and [{row}, {row}] is not zero"
    return ValueError(f"squareform: {fault}. With checks=False, only the upper triangle is read.")


_NOT_RESTORED = faults.fault_id(_not_restored)


def _symmetry(matrix: TensorInfo) -> Argument:
    """`Symmetry` in `squareform.cu`. Floats may differ by a rounding, after a few dozen others."""
    dtype, tolerance = matrix.dtype, 0.0
    if not dtypes.is_convertible(dtype):
        computed = f"u{8 * dtype.itemsize}"
    elif dtype.is_floating_point or dtype.is_complex:
        wide = (
            dtype
            if dtype.to_real().itemsize >= 4
            else (torch.float32, torch.complex64)[dtype.is_complex]
        )
        computed = dtypes.stored_ctype(wide)
        tolerance = torch.finfo(dtype).eps + 64 * torch.finfo(wide).eps
    else:
        computed = dtypes.computed_ctype(dtype)
    report = bounds(_NOT_RESTORED, matrix.shape[0], is_awaited=True)
    return compound(instantiate("Symmetry", computed), report, f64(tolerance))


@dataclass(frozen=True, kw_only=True)
class _Reshaping(Problem):
    matrix: TensorInfo
    vector: TensorInfo
    checks: bool

    @property
    def is_empty(self) -> bool:
        """A matrix of one element gives no distance, and has a diagonal to check."""
        return super().is_empty and not (self.checks and self.matrix.numel)

    def features(self) -> Features:
        traits, sizes = {"expands": self.output is self.matrix}, {"side": self.matrix.shape[0]}
        return Features("squareform/1", [self.output.dtype], traits, sizes)


class _Strided(Variant[_Reshaping]):
    name = "strided"
    source = Path(__file__).with_name("squareform.cu")
    space = {"threads": (128, 256)}

    def default(self, problem: _Reshaping) -> Config:
        return {"threads": 256}

    def launches(self, problem: _Reshaping, config: Config) -> list[Launch]:
        matrix, vector, threads = problem.matrix, problem.vector, config["threads"]
        indexer = Indexer.for_tensors(matrix, vector) if matrix.numel < 2**31 else Indexer(64)
        tensors = [indexer.tensor(each, each.strides[::-1]) for each in (matrix, vector)]
        check = _symmetry(matrix) if problem.checks else ABSENT
        expression = instantiate(
            "reshape_distances", problem.output is matrix, *tensors, check, f"u{indexer.bits}"
        )
        arguments = [*tensors, check, indexer.shape(matrix.shape)]
        return [
            Launch(
                Kernel(self.source, expression), ceil_div(matrix.numel, threads), threads, arguments
            )
        ]


class _Squareform(Op[_Reshaping]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _Reshaping:
        input = require_tensor(self.name, *operands)
        expands = len(input.shape) == 1
        side = math.isqrt(2 * input.numel) + 1 if expands else max(input.shape, default=0)
        shapes = (math.comb(side, 2),), (side, side)
        if input.shape not in shapes:
            raise ValueError(
                f"squareform: input has shape {list(input.shape)}, and must be a square matrix or "
                "a vector of n(n - 1)/2 elements"
            )
        shape = shapes[expands]
        output = to.describe(shape, dense_strides(shape), input.dtype, input.device)
        matrix, vector = (output, input) if expands else (input, output)
        checks = options[0] and not expands
        return _Reshaping(output=output, matrix=matrix, vector=vector, checks=checks)

    def run(self, operands: tuple[Any, ...], options: tuple[Any, ...] = (), out: Out = None) -> Any:
        result = super().run(operands, options, out)
        awaited_fault.wait()
        return result


_squareform = _Squareform(
    "squareform", operands=("input",), options=("checks",), variants=(_Strided(),)
)


@operation(gradient="distances.SQUAREFORM")
def squareform(input: Tensor, *, checks: bool = True) -> Tensor:
    """Turns `pdist`'s vector into a matrix, or back, as SciPy's does.

    A matrix must be symmetric to within rounding, and have zeros or NaN on its diagonal. That check
    waits for the GPU. With `checks=False`, only the part above the diagonal is read.
    """
    return _squareform.run((input,), (flag("squareform", "checks", checks),))
