"""Reductions that add or multiply, and the two that test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.reduce.problem import Reducer
from tuned_kernels.reduce.template import Dims, Reduce, folded, frozen
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.operands import Destination, TensorInfo, check_dtype, check_same_dtype
from tuned_kernels.runtime.parsing import detached, dtype_for
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.scan.scaled import can_leave_range, float_types, scaled_product


def _widened(dtype: torch.dtype) -> torch.dtype:
    return dtype if kind(dtype) >= 2 else torch.int64


def _added(dtype: torch.dtype, divisor: int = 1, *, of_products: bool = False) -> Reducer:
    if kind(dtype) < 2:
        return folded("Logical<0>" if dtype is torch.bool else "Sum", dtype)
    ctype = instantiate("FloatSum", *float_types(dtype), of_products)
    state_bytes = dtypes.accumulator(dtype).itemsize
    return Reducer(ctype, state_bytes, dtype, divisor, is_guarded=can_leave_range(dtype))


def _multiplied(dtype: torch.dtype, factors: int) -> Reducer:
    if kind(dtype) < 2:
        return folded("Logical<1>" if dtype is torch.bool else "Product", dtype)
    state, state_bytes = scaled_product(dtype, factors)
    return Reducer(instantiate("FloatProduct", state), state_bytes, dtype)


class _Total(Reduce):
    """Combines elements by `fold` in `dtype`, else that of `out`, else the input's made wide."""

    casts = True

    def __init__(
        self, name: str, fold: str, *, averages: bool = False, whole: bool = False
    ) -> None:
        super().__init__(name, "dtype", whole=whole)
        self._fold, self._averages = fold, averages

    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        (input,), (asked,) = rows.tensors, options
        allowed = dtypes.with_float8(dtypes.INEXACT if self._averages else dtypes.NUMBERS)
        is_cast = asked is not None or (kind(input.dtype) < 2 and not self._averages)
        check_dtype(self.name, input, dtypes.READABLE if is_cast else allowed)
        dtype = dtype_for(self.name, asked, to.out, _widened(input.dtype))
        check_dtype(self.name, replace(input, name="dtype", dtype=dtype), allowed)
        if self._fold == "Product":
            return _multiplied(dtype, rows.width)
        return _added(dtype, rows.width if self._averages else 1)


class _Dot(Reduce):
    def sources(self, tensors: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        input, tensor = tensors
        if len(input.shape) != 1 or input.shape != tensor.shape:
            raise RuntimeError(
                f"dot: input and tensor must be vectors of one length, and have shapes "
                f"{list(input.shape)} and {list(tensor.shape)}"
            )
        return tensors

    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        input, tensor = rows.tensors
        check_same_dtype("dot", tensor, input)
        check_dtype("dot", input, dtypes.with_float8(dtypes.NUMBERS_BUT_BOOL), NotImplementedError)
        return _added(input.dtype, of_products=True)


class _Trace(_Total):
    def sources(self, tensors: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        (input,) = tensors
        if len(input.shape) != 2:
            raise RuntimeError(f"trace: input must be a matrix, and has shape {list(input.shape)}")
        down, right = input.strides
        return [replace(input, shape=(min(input.shape),), strides=(down + right,))]


class _Test(Reduce):
    empty_means_all = False

    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        check_dtype(self.name, rows.tensors[0], dtypes.READABLE)
        return folded(f"Logical<{int(self.name == 'all')}>", torch.bool)

    def result_dtypes(self, rows: Rows, reducer: Reducer, to: Destination) -> Sequence[torch.dtype]:
        """As in PyTorch, uint8 stands in for bool."""
        return [torch.uint8 if (to.out or rows.tensors[0]).dtype is torch.uint8 else torch.bool]


class _Count(Reduce):
    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        check_dtype(self.name, rows.tensors[0], dtypes.READABLE)
        counter = torch.int32 if rows.indexer.bits == 32 else torch.int64
        return folded("Sum", counter)._replace(via=torch.bool)

    def result_dtypes(self, rows: Rows, reducer: Reducer, to: Destination) -> Sequence[torch.dtype]:
        return [torch.int64]


_sum, _prod = _Total("sum", "Sum"), _Total("prod", "Product")
_mean = _Total("mean", "Sum", averages=True)
_dot, _trace = (
    _Dot("dot", operands=("input", "tensor"), whole=True),
    _Trace("trace", "Sum", whole=True),
)
_any, _all = _Test("any"), _Test("all")
_count_nonzero = _Count("count_nonzero")


@operation(gradient="reductions.SUM", aten="sum.dim_IntList")
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, or over everything, as `torch.sum`. Integers add up in int64."""
    return _sum.run((input,), (frozen("sum", dim), keepdim, dtype), out)


@operation(gradient="reductions.PROD", aten="prod.dim_int")
def prod(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product over `dim`, as `torch.prod`, which however takes only one dimension."""
    return _prod.run((input,), (frozen("prod", dim), keepdim, dtype), out)


@operation(gradient="reductions.MEAN", aten="mean.dim")
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over `dim`, or over everything, as `torch.mean`."""
    return _mean.run((input,), (frozen("mean", dim), keepdim, dtype), out)


@operation(gradient="reductions.DOT", aten="dot")
def dot(input: Tensor, tensor: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sum of the products of two vectors' elements, as `torch.dot`."""
    return _dot.run((input, tensor), (None, False), out)


@operation(gradient="reductions.TRACE")
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal, as `torch.trace`."""
    return _trace.run((input,), (None, False, None))


@operation(aten=["any", "any.dim", "any.dims"])
def any(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Whether some element over `dim` is not zero, as `torch.any`."""
    return _any.run((detached(input),), (frozen("any", dim), keepdim), out)


@operation(aten=["all", "all.dim", "all.dims"])
def all(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Whether no element over `dim` is zero, as `torch.all`."""
    return _all.run((detached(input),), (frozen("all", dim), keepdim), out)


@operation
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements over `dim` are not zero, as `torch.count_nonzero`. A NaN counts."""
    return _count_nonzero.run((detached(input),), (frozen("count_nonzero", dim), False))
