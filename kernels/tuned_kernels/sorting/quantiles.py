"""`quantile`: the values at given fractions of a sorted row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime.arguments import Argument, Indexer, bounds, compound, u32
from tuned_kernels.runtime.faults import op_id
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    ScalarInfo,
    TensorInfo,
    check_dtype,
    check_same_dtype,
    common_device,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import flag
from tuned_kernels.runtime.promotion import scalar_argument
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.sorting.problem import Lines, OrderProblem, describe_results, reduced, spread
from tuned_kernels.sorting.statistics import RANK_VARIANTS

# In the order of `Interpolation` in `results.cuh`.
_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


@dataclass(frozen=True, kw_only=True)
class _QuantileProblem(OrderProblem):
    key_prefix = "ranks/1"

    q: Operand
    interpolation: int

    @cached_property
    def indexer(self) -> Indexer:
        of_q = Indexer.for_tensors(self.q).bits if isinstance(self.q, TensorInfo) else 32
        return Indexer(max(super().indexer.bits, of_q))

    @property
    def results(self) -> Argument:
        if isinstance(self.q, ScalarInfo):
            q = scalar_argument(self.q, torch.float64)
        else:
            q = self.indexer.tensor(self.q, self.q.strides)
        out, count = self._written(self.values), self.indexer.offset(self.count)
        ranks = bounds(op_id("quantile: q must be in [0, 1]"), self.rows.width)
        members = out, q, ranks, count, u32(self.interpolation)
        return compound(instantiate("Quantiles", out, q, count), *members)


class _Quantile(Op[OrderProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> OrderProblem:
        input, q = require_tensor(self.name, operands[0]), operands[1]
        dim, keepdim, interpolation = options
        _check(input, q, interpolation)
        dims = range(len(input.shape)) if dim is None else (wrap_dim(self.name, dim, input),)
        shape = reduced(input, dims, keepdim=flag(self.name, "keepdim", keepdim))
        fractions = q.shape if isinstance(q, TensorInfo) else ()
        # The dimension of q comes first, and lies innermost.
        order = [*range(len(fractions)), *reversed(range(len(fractions), len(fractions + shape)))]
        strides = dense_strides(fractions + shape, order)
        (output,) = describe_results(to, input, fractions + shape, strides, (None,))
        step, *across = output.strides if fractions else (0, *output.strides)
        return _QuantileProblem(
            output=output,
            encoders={} if isinstance(q, TensorInfo) else {q.slot: _fraction},
            input=input,
            dims=dims,
            count=q.numel if isinstance(q, TensorInfo) else 1,
            values=Lines(output, spread(across, input, dims), step),
            q=q,
            interpolation=_INTERPOLATIONS.index(interpolation),
        )


def _check(input: TensorInfo, q: Operand, interpolation: object) -> None:
    if not isinstance(interpolation, str):
        raise TypeError(
            f"quantile: interpolation must be a str, not {type(interpolation).__name__}"
        )
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(
            f"quantile: interpolation is {interpolation!r}, and must be one of "
            f"{', '.join(_INTERPOLATIONS)}"
        )
    check_dtype("quantile", input, (torch.float32, torch.float64))
    if not input.numel:
        raise RuntimeError(f"quantile: input is empty (shape {list(input.shape)})")
    if isinstance(q, TensorInfo):
        if len(q.shape) > 1:
            raise RuntimeError(f"quantile: q has shape {list(q.shape)}, and must be 0-d or 1-d")
        check_same_dtype("quantile", q, input)
        common_device("quantile", (input, q))
    elif q.dtype.is_complex:
        raise TypeError("quantile: q must be a real number or a tensor, not a complex number")


def _fraction(q: float) -> float:
    if not 0 <= q <= 1:
        raise RuntimeError(f"quantile: q is {q}, and must be in [0, 1]")
    return float(q)


_quantile = _Quantile(
    "quantile",
    operands=("input", "q"),
    options=("dim", "keepdim", "interpolation"),
    variants=RANK_VARIANTS,
)


@operation(gradient="statistics.QUANTILE")
def quantile(
    input: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """The `q`-th quantiles of each row, as `torch.quantile`, but of rows of any length."""
    return _quantile.run((input, q), (dim, keepdim, interpolation), out)
