"""Copies between layouts and dtypes, and fills, on the elementwise kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.copy import Copy
from tuned_kernels.elementwise.problem import MapProblem
from tuned_kernels.layout.formats import format_strides
from tuned_kernels.runtime.dtypes import FLOAT8
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.layout import Dim, broadcasts_to
from tuned_kernels.runtime.operands import (
    Destination,
    Number,
    Operand,
    TensorInfo,
    as_number,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Unsupported, Use

_FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


class _Contiguous(Copy):
    def output(self, source: Operand, options: Sequence[Any], to: Destination) -> TensorInfo:
        source, (memory_format,) = require_tensor(self.name, source), options
        if not isinstance(memory_format, torch.memory_format):
            raise TypeError(
                f"{self.name}: memory_format must be a torch.memory_format, not {memory_format!r}"
            )
        rank = len(source.shape)
        if memory_format != torch.contiguous_format and _FORMAT_RANKS.get(memory_format) != rank:
            raise RuntimeError(
                f"{self.name}: memory_format {memory_format} is no layout for x of shape "
                f"{list(source.shape)}"
            )
        strides = format_strides(source.shape, channels_last=memory_format in _FORMAT_RANKS)
        return to.describe(source.shape, strides, source.dtype, source.device)


class _Overwrite(Copy):
    """A copy into the caller's tensor, which arrives as `out` and keeps its shape."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        (source,) = operands
        target = to.out
        assert target is not None
        if target.device.type != "cpu":
            source = as_number(source)
        if isinstance(source, TensorInfo):
            common_device(self.name, (target, source))
        return super().prepare([source], options, to)


class _Copy(_Overwrite):
    out_name = "dst"

    def output(self, source: Operand, options: Sequence[Any], to: Destination) -> TensorInfo:
        assert to.out is not None
        shape, own = to.out.shape, source.shape if isinstance(source, TensorInfo) else ()
        if not broadcasts_to(own, shape):
            raise RuntimeError(
                f"{self.name}: src of shape {list(own)} does not broadcast to dst of shape "
                f"{list(shape)}"
            )
        return to.describe(shape, to.out.strides, to.out.dtype, to.out.device)


class Fill(Copy):
    """A copy of one value to every element."""

    def __init__(self, name: str, *, operand: str, options: Sequence[str] = ()) -> None:
        super().__init__(name, operand=operand, options=options)
        del self.variants["tiled"]  # One value is never transposed.


class _Fill(_Overwrite, Fill):
    out_name = "input"

    def output(self, source: Operand, options: Sequence[Any], to: Destination) -> TensorInfo:
        """Elements may share memory, as all get the same value."""
        if isinstance(source, TensorInfo) and source.shape:
            raise RuntimeError(
                f"{self.name}: value must be a number or a 0-d tensor, and has shape "
                f"{list(source.shape)}"
            )
        assert to.out is not None
        return to.out

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        problem = super().prepare(operands, options, to)
        distinct = [dim for dim in problem.dims if dim.strides[0]]
        return replace(problem, dims=distinct or [Dim(1, problem.dims[0].strides)])


_contiguous = _Contiguous("contiguous", operand="x", options=("memory_format",))
_copy = _Copy("copy_", operand="src")
_fill = _Fill("fill_", operand="value")


@operation(gradient=by_operand(x=lambda grad: grad))
def contiguous(
    x: Tensor, *, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """`x.contiguous()`: `x` itself if it has that layout, and else a copy that has."""
    try:
        if x.is_contiguous(memory_format=memory_format):
            return x
    except (AttributeError, RuntimeError, TypeError):
        pass  # Planning names the bad argument.
    return _contiguous.run((x,), (memory_format,))


def _as_copy(target: Tensor, source: Any, non_blocking: bool = False) -> Use:
    if not isinstance(source, Tensor):
        raise Unsupported("its source is a number")
    if source.device != target.device:
        raise Unsupported("it copies between devices")
    if source.dtype != target.dtype and (target.dtype in FLOAT8 or source.is_complex()):
        raise Unsupported("PyTorch has rules of its own for this conversion")
    return Use("copy_", (target.data, source), {}, lambda result: target)


@operation(gradient=by_operand(src=lambda grad: grad), aten=Aten("copy_", _as_copy))
def copy_(dst: Tensor, src: Tensor | Number, non_blocking: bool = False) -> Tensor:
    """`dst.copy_(src)` on one device: `src` is broadcast, and converted to `dst`'s dtype.

    Such a copy never blocks, so `non_blocking` changes nothing.
    """
    if not isinstance(dst, Tensor):
        raise TypeError(f"copy_: dst must be a tensor, not {type(dst).__name__}")
    return _copy.run((src,), (), dst)


@operation(gradient=by_operand(value=lambda grad: grad))
def fill_(input: Tensor, value: Tensor | Number) -> Tensor:
    """`input.fill_(value)`. `value` is a number or a 0-d tensor."""
    if not isinstance(input, Tensor):
        raise TypeError(f"fill_: input must be a tensor, not {type(input).__name__}")
    return _fill.run((value,), (), input)
