"""What a plan may know of a call's operands: everything but their data and their addresses."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy
import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import aliasing, dtypes

Number: TypeAlias = bool | int | float | complex
Out: TypeAlias = torch.Tensor | Sequence[torch.Tensor] | None

# The widest memory access, in bytes.
WIDEST_ACCESS = 16


class Deferred(torch.Tensor):
    """A tensor whose elements are computed only when something needs them."""

    def computed(self) -> torch.Tensor:
        raise NotImplementedError


class NotYetComputed(Exception):
    """An op met a `Deferred`. Its operation starts again with the real tensor."""


@dataclass(frozen=True)
class TensorInfo:
    """A tensor operand. `slot` is its place among the call's run-time values."""

    name: str
    slot: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    phase: int = 0  # The address, modulo WIDEST_ACCESS.
    conj: bool = False
    neg: bool = False
    start: int = 0  # The bytes from the slot's address to the first element.

    def moved(self, elements: int) -> TensorInfo:
        """The same view, from so many elements further on."""
        step = elements * self.dtype.itemsize
        return replace(self, start=self.start + step, phase=(self.phase + step) % WIDEST_ACCESS)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements from the first in memory to the last, gaps included."""
        if self.numel == 0:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def is_lazy(self) -> bool:
        return self.conj or self.neg


@dataclass(frozen=True)
class ScalarInfo:
    """A number whose value is read at each call: a Python one, or a 0-d CPU tensor by a GPU's."""

    name: str
    slot: int
    dtype: torch.dtype
    is_tensor: bool = False
    is_omitted: bool = False  # It is the None in place of an optional tensor.


Operand: TypeAlias = TensorInfo | ScalarInfo


@dataclass(frozen=True)
class Destination:
    """Where a result goes: into the caller's `out`, or else into a new tensor in `slot`.

    Where the caller gave a tuple, `out` is its first tensor and `other_outs` the rest.
    """

    op: str
    slot: int
    out: TensorInfo | None
    other_outs: tuple[TensorInfo, ...] = ()

    @property
    def outs(self) -> tuple[TensorInfo, ...]:
        return () if self.out is None else (self.out, *self.other_outs)

    def other(self, number: int) -> Destination:
        """Where result `number` goes, for an op that has several."""
        if 0 < len(self.outs) <= number:
            raise TypeError(f"{self.op}: out must be a tuple with a tensor for each result")
        return Destination(self.op, self.slot + number, self.outs[number] if self.outs else None)

    def require_dtype(self, dtype: torch.dtype) -> None:
        if self.out is not None and self.out.dtype != dtype:
            raise RuntimeError(
                f"{self.op}: {self.out.name} is {dtypes.name(self.out.dtype)}, and must be "
                f"{dtypes.name(dtype)}"
            )

    def describe(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> TensorInfo:
        """The tensor that the kernel writes, given the one that the op would allocate."""
        if self.out is None:
            return TensorInfo("out", self.slot, dtype, device, tuple(shape), tuple(strides))
        if self.out.device != device:
            raise RuntimeError(f"{self.op}: out is on {self.out.device}, the inputs on {device}")
        if aliasing.overlaps_itself(self.out):
            raise RuntimeError(
                f"{self.op}: several elements of {self.out.name} (shape {list(self.out.shape)}, "
                f"strides {list(self.out.strides)}) share one memory location. Clone it first."
            )
        if self.out.shape != tuple(shape):
            return replace(self.out, shape=tuple(shape), strides=tuple(strides))
        return self.out


def describe(op: str, name: str, slot: int, value: object) -> Operand:
    """Describes an argument, and refuses any that a kernel cannot take."""
    if isinstance(value, Deferred):
        raise NotYetComputed(f"{op}: {name}")
    if isinstance(value, torch.Tensor):
        if problem := _why_unusable(value):
            raise RuntimeError(f"{op}: {name} {problem}")
        return TensorInfo(
            name,
            slot,
            value.dtype,
            value.device,
            tuple(value.shape),
            value.stride(),
            value.data_ptr() % WIDEST_ACCESS,
            value.is_conj(),
            value.is_neg(),
        )
    if isinstance(value, bool | numpy.bool_):
        return ScalarInfo(name, slot, torch.bool)
    if isinstance(value, numbers.Integral):
        return ScalarInfo(name, slot, torch.int64)
    if isinstance(value, numbers.Real):
        return ScalarInfo(name, slot, torch.get_default_dtype())
    if isinstance(value, numbers.Complex):
        return ScalarInfo(name, slot, torch.get_default_dtype().to_complex())
    raise TypeError(f"{op}: {name} must be a tensor or a number, not {type(value).__name__}")


def _why_unusable(tensor: torch.Tensor) -> str | None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantized, and this op takes plain dense tensors"
    if tensor.device.type not in ("cuda", "cpu"):
        return f"is on {tensor.device}, and kernels run on CUDA tensors or emulate CPU ones"
    if tensor.requires_grad and torch.is_grad_enabled():
        if compat.current_graph_task() >= 0:
            return "requires grad, and this op has no backward, so create_graph=True cannot be used"
        return "requires grad, and this op has no backward. Detach it, or use torch.no_grad()."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, whose memory a kernel cannot read directly"
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if tensor.numel() and not address:
        return "has no memory behind it: it was freed, or is traced by torch.func"
    if address % tensor.dtype.itemsize:
        return f"starts at an address that is not a multiple of its {tensor.dtype.itemsize} bytes"
    return None


def require_tensor(op: str, operand: Operand) -> TensorInfo:
    if not isinstance(operand, TensorInfo):
        raise TypeError(f"{op}: {operand.name} must be a tensor, not a number")
    return operand


def optional_tensor(op: str, operand: Operand) -> TensorInfo | None:
    is_omitted = isinstance(operand, ScalarInfo) and operand.is_omitted
    return None if is_omitted else require_tensor(op, operand)


def as_number(operand: Operand) -> Operand:
    """A 0-d CPU tensor may stand for a number."""
    if isinstance(operand, TensorInfo) and not operand.shape and operand.device.type == "cpu":
        return ScalarInfo(operand.name, operand.slot, operand.dtype, is_tensor=True)
    return operand


def check_index_dtype(op: str, index: TensorInfo, error: type[Exception] = RuntimeError) -> None:
    check_dtype(op, index, dtypes.INDICES, error)


def check_dtype(
    op: str,
    tensor: TensorInfo,
    allowed: tuple[torch.dtype, ...],
    error: type[Exception] = RuntimeError,
) -> None:
    if tensor.dtype not in allowed:
        raise error(
            f"{op}: {tensor.name} is {dtypes.name(tensor.dtype)}, and must be "
            f"{'one of ' if len(allowed) > 1 else ''}{dtypes.names(allowed)}"
        )


def check_result_dtype(
    op: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]
) -> torch.dtype:
    """For an op that makes a tensor of whichever dtype it is asked for."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: dtype must be a torch.dtype, not {dtype!r}")
    if dtype not in allowed:
        raise NotImplementedError(
            f"{op}: not implemented for dtype {dtypes.name(dtype)}. It takes "
            f"{dtypes.names(allowed)}."
        )
    return dtype


def check_size(op: str, size: Sequence[int]) -> None:
    if any(each < 0 for each in size):
        raise RuntimeError(f"{op}: size {list(size)} has a negative dimension")


def check_same_dtype(op: str, tensor: TensorInfo | None, like: TensorInfo) -> None:
    if tensor is not None and tensor.dtype != like.dtype:
        raise RuntimeError(
            f"{op}: {tensor.name} is {dtypes.name(tensor.dtype)}, and must be "
            f"{dtypes.name(like.dtype)} as {like.name} is"
        )


def check_convertible(op: str, operand: Operand, dtype: torch.dtype) -> None:
    if operand.dtype != dtype and not all(map(dtypes.is_convertible, (operand.dtype, dtype))):
        raise NotImplementedError(
            f"{op}: {operand.name} cannot be converted from {dtypes.name(operand.dtype)} to "
            f"{dtypes.name(dtype)}"
        )


def common_device(op: str, tensors: Iterable[TensorInfo]) -> torch.device:
    first, *others = tensors
    for other in others:
        if other.device != first.device:
            raise RuntimeError(
                f"{op}: {first.name} is on {first.device} and {other.name} is on {other.device}. "
                "Move them to one device."
            )
    return first.device


def wrap_dim(op: str, dim: object, tensor: TensorInfo) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor counts as having one."""
    if isinstance(dim, bool) or not isinstance(dim, numbers.Integral | torch.SymInt):
        raise TypeError(f"{op}: dim must be an integer, not {type(dim).__name__}")
    rank = max(len(tensor.shape), 1)
    if not -rank <= int(dim) < rank:
        raise IndexError(
            f"{op}: dim {dim} is out of range [{-rank}, {rank - 1}] for {tensor.name} of shape "
            f"{list(tensor.shape)}"
        )
    return int(dim) % rank
