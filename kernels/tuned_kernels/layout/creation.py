"""Ops that make a tensor from a few numbers: `full`, `eye`, `arange` and `linspace`."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.layout import rules
from tuned_kernels.layout.assembly import Assembly, AssemblyProblem, by_rule, result
from tuned_kernels.layout.copies import Fill
from tuned_kernels.layout.diagonals import band
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import i64
from tuned_kernels.runtime.operands import (
    Destination,
    Number,
    Operand,
    ScalarInfo,
    TensorInfo,
    check_result_dtype,
    check_size,
)
from tuned_kernels.runtime.parsing import (
    Device,
    device_for,
    dtype_for,
    integer,
    integers,
    number,
    number_encoder,
)
from tuned_kernels.runtime.promotion import kind, scalar_argument, scalar_encoder
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import flatten

_WIDEST = (torch.int64, torch.int64, torch.float64, torch.complex128)  # By `kind`.
_WHOLE = (*dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED)
_FLOATS = (float, torch.SymFloat)
_SPACED = Path(__file__).with_name("spaced.cuh")


class _Full(Fill):
    def output(self, source: Operand, options: Sequence[Any], to: Destination) -> TensorInfo:
        size, dtype, device = options
        check_size(self.name, size)
        return result(to, size, dtype, device)


class _Eye(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        *shape, dtype, device = options
        for name, size in zip(self.options, shape, strict=False):
            if size < 0:
                raise RuntimeError(f"{self.name}: {name} must not be negative, and is {size}")
        check_result_dtype(self.name, dtype, dtypes.READABLE)
        output = result(to, shape, dtype, device)
        return by_rule(output, band(output, 0, 0, rules.constant(i64(1), dtype)))


class _Arange(Assembly):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        count, dtype, device = options
        check_result_dtype(self.name, dtype, (*dtypes.FLOATS, *_WHOLE))
        numbers, wide = _numbers(operands), _WIDEST[kind(dtype)]
        start, step = (scalar_argument(each, wide) for each in numbers)
        rule = rules.ramp(start, step, rules.Linear((1,)), dtype)
        fits = dtype if dtype is torch.uint64 else wide
        encoders = {each.slot: number_encoder(self.name, each, fits) for each in numbers}
        return replace(by_rule(result(to, (count,), dtype, device), rule), encoders=encoders)


class _Linspace(Assembly):
    """Its operands are the ends and the step, or for integers the numbers of `spaced.cuh`."""

    @property
    def generated_source(self) -> str:
        return f"\n{flatten(_SPACED)}"

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> AssemblyProblem:
        count, dtype, device = options
        if count < 0:
            raise RuntimeError(f"{self.name}: steps must not be negative, and is {count}")
        check_result_dtype(self.name, dtype, (*dtypes.INEXACT, *_WHOLE))
        output, index = result(to, (count,), dtype, device), rules.Linear((1,))
        numbers, wide = _numbers(operands), _WIDEST[kind(dtype)]
        passed = [scalar_argument(each, wide) for each in numbers]
        if wide is torch.int64:
            rule = rules.spaced(passed, index, dtype)
            encoders = {
                each.slot: scalar_encoder(self.name, each, wide, must_fit=False) for each in numbers
            }
            return replace(by_rule(output, rule), encoders=encoders, preamble=self.generated_source)
        start, end, step = passed
        # Each half is measured from its own end, so that both ends are exact.
        halves = [
            rules.ramp(start, step, index, dtype),
            rules.ramp(end, step, replace(index, base=1 - count), dtype),
        ]
        rule = rules.pieces(index, [0, max(count // 2, 1), count], halves)
        fits = dtype, dtype, wide
        encoders = {
            n.slot: number_encoder(self.name, n, to) for n, to in zip(numbers, fits, strict=True)
        }
        return replace(by_rule(output, rule), encoders=encoders)


def _numbers(operands: Sequence[Operand]) -> list[ScalarInfo]:
    return [each for each in operands if isinstance(each, ScalarInfo)]


_full = _Full("full", operand="fill_value", options=("size", "dtype", "device"))
_eye = _Eye("eye", operands=(), options=("n", "m", "dtype", "device"))
_arange = _Arange("arange", operands=("start", "step"), options=("count", "dtype", "device"))
_linspace = _Linspace(
    "linspace", operands=("start", "end", "step", "gaps"), options=("steps", "dtype", "device")
)


def _inferred(value: Number) -> torch.dtype:
    if isinstance(value, int):
        return torch.bool if isinstance(value, bool) else torch.int64
    default = torch.get_default_dtype()
    return default.to_complex() if isinstance(value, complex) else default


@operation
def full(
    size: Sequence[int],
    fill_value: Number,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """A tensor of shape `size` that holds `fill_value` throughout, as `torch.full`."""
    value = number("full", "fill_value", fill_value)
    dtype = dtype_for("full", dtype, out, _inferred(value))
    options = integers("full", "size", size), dtype, device_for("full", device, out)
    return _full.run((value,), options, out)


@operation
def eye(
    n: int,
    m: int | None = None,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """An `n` by `m` matrix with ones on its diagonal and zeros elsewhere, as `torch.eye`."""
    rows = integer("eye", "n", n)
    columns = rows if m is None else integer("eye", "m", m)
    dtype = dtype_for("eye", dtype, out, torch.get_default_dtype())
    return _eye.run((), (rows, columns, dtype, device_for("eye", device, out)), out)


@operation
def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """`start`, `start + step` and so on, short of `end`, as `torch.arange`.

    A lone number is `end`. Floats are worked out in double precision, whatever the dtype.
    """
    if end is None:
        start, end = 0, start
    op = "arange"
    first, last, by = number(op, "start", start), number(op, "end", end), number(op, "step", step)
    dtype = dtype_for(op, dtype, out, _inferred(first + last + by))
    options = _count(first, last, by, dtype), dtype, device_for(op, device, out)
    return _arange.run((first, by), options, out)


def _count(start: Any, end: Any, step: Any, dtype: torch.dtype) -> int:
    """As in PyTorch, floats are truncated first for int64, and for no other dtype."""
    if dtype in _WHOLE and isinstance(step, float) and 0 < abs(step) < 1:
        raise ValueError(f"arange: step={step} is zero in {dtypes.name(dtype)}")
    if dtype is torch.int64 and isinstance(end, int | float) and math.inf > abs(end) > 2**63:
        raise RuntimeError(f"arange: end={end} overflows int64")
    try:
        if dtype is torch.int64 or not any(
            isinstance(each, _FLOATS) for each in (start, end, step)
        ):
            count = -((int(start) - int(end)) // int(step))
        else:
            count = math.ceil((float(end) - float(start)) / step)
        if (end >= start if step > 0 else end <= start) and count < 2**63:
            return count
    except (ArithmeticError, TypeError, ValueError):
        pass  # A step of zero, or a number that is not finite and real.
    raise RuntimeError(
        f"arange: no finite number of steps of step={step} leads from start={start} to end={end} "
        f"in {dtypes.name(dtype)}"
    )


@operation
def linspace(
    start: Number | Tensor,
    end: Number | Tensor,
    steps: int,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end` inclusive, as `torch.linspace`.

    Floats are worked out in double precision, whatever the dtype. Integers are the exact values,
    rounded towards zero.
    """
    op = "linspace"
    for name, value in (("start", start), ("end", end)):
        if isinstance(value, Tensor) and value.shape:
            raise RuntimeError(f"{op}: {name} must be 0-d, and has shape {list(value.shape)}")
    first, last = number(op, "start", start), number(op, "end", end)
    steps = integer(op, "steps", steps)
    dtype = dtype_for(op, dtype, out, _inferred(first + last + 0.0))
    gaps, options = max(int(steps) - 1, 1), (steps, dtype, device_for(op, device, out))
    if dtype in _WHOLE:
        first, last = _truncated("start", first, dtype), _truncated("end", last, dtype)
        whole_step, left = divmod(last - first, gaps)
        return _linspace.run((first, whole_step % 2**64, left, gaps), options, out)
    step = (last - first) / gaps if gaps > 1 else 0.0
    if cmath.isinf(step):  # The span may overflow where no value does.
        step = last / gaps - first / gaps
        if cmath.isinf(step * (gaps // 2)):  # So may half of it, if the step was rounded up.
            step *= 1 - 2**-52
    return _linspace.run((first, last, step), options, out)


def _truncated(name: str, value: Number, dtype: torch.dtype) -> int:
    limits = torch.iinfo(dtype)
    if isinstance(value, complex) or not limits.min <= value <= limits.max:
        raise RuntimeError(f"linspace: {name}={value} does not fit in {dtypes.name(dtype)}")
    return int(value)
