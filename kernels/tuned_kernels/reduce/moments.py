"""Reductions that describe a distribution: its spread, its shape, and its log-sum-exp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.reduce.problem import Reducer
from tuned_kernels.reduce.template import Dims, Reduce, frozen
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.operands import Destination, check_dtype
from tuned_kernels.runtime.parsing import dtype_for, flag, real
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.scan.scaled import can_leave_range, float_types


class _Statistic(Reduce):
    """Its result is a real float, and `out` may be any."""

    def result_dtypes(self, rows: Rows, reducer: Reducer, to: Destination) -> Sequence[torch.dtype]:
        if to.out is None:
            return [reducer.via.to_real()]
        check_dtype(self.name, to.out, dtypes.STORED_FLOATS)
        return [to.out.dtype]


class _Spread(_Statistic):
    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        (input,), (correction,) = rows.tensors, options
        check_dtype(self.name, input, dtypes.with_float8(dtypes.INEXACT))
        wide = dtypes.accumulator(input.dtype)
        state_bytes = wide.itemsize + 2 * wide.to_real().itemsize
        freedom = max(rows.width - correction, 0) if rows.width else 0
        ctype = instantiate("Variance", *float_types(input.dtype), self.name == "std")
        return Reducer(
            ctype, state_bytes, input.dtype, freedom, is_guarded=can_leave_range(input.dtype)
        )

    def __call__(
        self, input: Tensor, dim: Any, unbiased: Any, keepdim: Any, correction: Any, out: Any
    ) -> Tensor:
        if type(dim) is bool and unbiased is None:  # PyTorch's old `var(input, unbiased)`.
            dim, unbiased = None, dim
        if unbiased is not None:
            if correction is not None:
                raise TypeError(f"{self.name}: give unbiased or correction, but not both")
            correction = int(flag(self.name, "unbiased", unbiased))
        correction = 1 if correction is None else real(self.name, "correction", correction)
        return self.run((input,), (frozen(self.name, dim), keepdim, correction), out)


class _LogSumExp(_Statistic):
    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        (input,) = rows.tensors
        check_dtype(self.name, input, dtypes.with_float8(dtypes.ORDERED), NotImplementedError)
        dtype = input.dtype
        if not dtype.is_floating_point:
            dtype = dtype_for(self.name, None, to.out, torch.get_default_dtype())
        wide, is_rough = dtypes.accumulator(dtype), dtype.itemsize == 2
        ctype = f"LogSumExp<{dtypes.stored_ctype(wide)}, {int(is_rough)}>"
        return Reducer(ctype, 2 * wide.itemsize, dtype, effort=2.5)


class _Shape(_Statistic):
    """As in SciPy, a sample that is too small to be corrected for bias is left as it is."""

    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        (input,), count = rows.tensors, rows.width
        check_dtype(self.name, input, dtypes.STORED_FLOATS)
        bias, *fisher = map(flag, [self.name] * 2, self.options[2:], options)
        order, divisor, offset = 3 + len(fisher), 1.0, 0.0
        if order == 3 and not bias and count > 2:
            divisor = (count - 2) / math.sqrt(count * (count - 1))
        if order == 4 and not bias and count > 3:
            below = (count - 2) * (count - 3)
            divisor, offset = below / (count**2 - 1), 3 - 3 * (count - 1) ** 2 / below
        offset -= 3 * any(fisher)
        # It works in doubles, which hold the fourth power of any narrower float.
        is_guarded = input.dtype is torch.float64
        return Reducer(f"StandardMoment<{order}>", 40, input.dtype, divisor, offset, is_guarded)


_var, _std = _Spread("var", "correction"), _Spread("std", "correction")
_logsumexp = _LogSumExp("logsumexp")
_skew, _kurtosis = _Shape("skew", "bias"), _Shape("kurtosis", "bias", "fisher")


@operation(gradient="reductions.VAR", aten="var.correction")
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The variance over `dim`, as `torch.var`. The divisor is the count less `correction`, or 1."""
    return _var(input, dim, unbiased, keepdim, correction, out)


@operation(gradient="reductions.STD", aten="std.correction")
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The square root of `var`, as `torch.std`."""
    return _std(input, dim, unbiased, keepdim, correction, out)


@operation(gradient="reductions.LOGSUMEXP")
def logsumexp(
    input: Tensor, dim: Dims, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(input), dim))` without overflow, as `torch.logsumexp`."""
    return _logsumexp.run((input,), (frozen("logsumexp", dim), keepdim), out)


@operation(gradient="reductions.SKEW")
def skew(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    bias: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The third standardised moment over `dim`, as `scipy.stats.skew`. NaN if all are equal."""
    return _skew.run((input,), (frozen("skew", dim), keepdim, bias), out)


@operation(gradient="reductions.KURTOSIS")
def kurtosis(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    fisher: bool = True,
    bias: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The fourth standardised moment, less 3 under `fisher`, as `scipy.stats.kurtosis`."""
    return _kurtosis.run((input,), (frozen("kurtosis", dim), keepdim, bias, fisher), out)
