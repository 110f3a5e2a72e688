"""`histc`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from ctypes import c_float
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.reduce import amax, amin
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.fake import Fake
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    check_dtype,
    describe,
    require_tensor,
)
from tuned_kernels.runtime.parsing import integer, number
from tuned_kernels.runtime.promotion import scalar_encoder
from tuned_kernels.runtime.public import operation
from tuned_kernels.statistics.histogram_variants import Global, HistogramProblem, Private

_FLOAT32, _INT64 = torch.finfo(torch.float32), torch.iinfo(torch.int64)


class _Histogram(Op[HistogramProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> HistogramProblem:
        input, (bins,) = require_tensor(self.name, operands[0]), options
        edges = tuple(each for each in operands if isinstance(each, ScalarInfo))
        to.require_dtype(input.dtype)
        binned = input.dtype
        if not binned.is_floating_point and any(each.dtype.is_floating_point for each in edges):
            binned = torch.float64
        return HistogramProblem(
            output=to.describe([bins], [1], input.dtype, input.device),
            encoders={
                each.slot: scalar_encoder(self.name, each, binned, must_fit=False) for each in edges
            },
            input=input,
            edges=edges,
            binned=binned,
        )


_histogram = _Histogram(
    "histc", operands=("input", "min", "max"), options=("bins",), variants=(Private(), Global())
)


def _edge(name: str, value: object, dtype: torch.dtype) -> float:
    """An end of the range, as the kernel will hold it."""
    edge = number("histc", name, value)
    if isinstance(edge, complex):
        raise RuntimeError(f"histc: {name} is {edge}, and must be real")
    if not math.isfinite(edge):
        raise RuntimeError(f"histc: {name} is {edge}, and the range must be finite")
    low, high = _limits(dtype)
    if not low <= edge <= high:
        raise RuntimeError(f"histc: {name}={edge} is out of range for {dtypes.name(dtype)}")
    if not dtype.is_floating_point:
        return int(edge) if edge == int(edge) else edge
    return float(edge) if dtype is torch.float64 else c_float(edge).value


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if not dtype.is_floating_point:
        return _INT64.min, _INT64.max
    largest = sys.float_info.max if dtype is torch.float64 else _FLOAT32.max
    return -largest, largest


def _around(value: float, dtype: torch.dtype) -> tuple[float, float]:
    """A range with `value` in its middle: 1 to each side, or more if 1 would be rounded away."""
    margin: float = 1
    if dtype.is_floating_point:
        margin = max(1, math.ulp(value) * (1 if dtype is torch.float64 else 2**29))
    low, high = _limits(dtype)
    return max(value - margin, low), min(value + margin, high)


@operation(fake=Fake(lambda input, bins=100, *limits, **options: input.new_empty(bins)))
def histc(
    input: Tensor, bins: int = 100, min: float = 0, max: float = 0, *, out: Tensor | None = None
) -> Tensor:
    """How many elements lie in each of `bins` equal parts of `[min, max]`, as `torch.histc`.

    If `min` equals `max`, the range is that of the data, and the call waits for the GPU.
    """
    if not isinstance(input, Tensor) or input.dtype not in dtypes.REALS or input.requires_grad:
        tensor = require_tensor("histc", describe("histc", "input", 0, input))
        check_dtype("histc", tensor, dtypes.REALS, NotImplementedError)
    if (bins := integer("histc", "bins", bins)) <= 0:
        raise RuntimeError(f"histc: bins is {bins}, and must be positive")
    dtype = input.dtype
    low, high = _edge("min", min, dtype), _edge("max", max, dtype)
    if low > high:
        raise RuntimeError(f"histc: min is {min}, and must not be above max, which is {max}")
    if low == high and input.numel():
        lowest, highest = amin(input), amax(input)
        low = _edge("the lowest element of input", lowest.item(), dtype)
        high = _edge("the highest element of input", highest.item(), dtype)
    if low == high:
        low, high = _around(low, dtype)
    return _histogram.run((input, low, high), (bins,), out)
