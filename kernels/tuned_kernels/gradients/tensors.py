"""Small steps that many rules take. None of them lets torch copy or compute."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast, mul
from tuned_kernels.layout import contiguous, full
from tuned_kernels.reduce import sum
from tuned_kernels.runtime.dtypes import FLOAT8, promoted
from tuned_kernels.runtime.operands import Number


def is_empty(shape: Sequence[int]) -> bool:
    """A symbolic size is never asked, as it may depend on data."""
    for size in shape:  # noqa: SIM110 (A generator would cost each backward pass a microsecond.)
        if type(size) is int and not size:
            return True
    return False


def refuse_second_gradient(op: str, where: str = "") -> NoReturn:
    raise RuntimeError(
        f"{op}: its gradient has no backward{where}, so create_graph=True cannot be used"
    )


def zero(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One zero, seen in every place."""
    if device.type == "cpu" and not shape:
        return torch.zeros((), dtype=dtype)  # Beside a GPU's tensors, it stood for a number.
    return full((), 0, dtype=dtype, device=device).expand(shape)


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return full(shape, 0, dtype=like.dtype, device=like.device)


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A real operand's gradient is the real part, so dropping the other needs no warning."""
    if (own := tensor.dtype) is dtype:
        return tensor
    return cast(tensor.real if own.is_complex and not dtype.is_complex else tensor, dtype)


def wide(tensor: Tensor) -> Tensor:
    """Halves and float8 as float32, for a rule of many steps or one that adds atomically."""
    return cast(tensor, torch.float32) if tensor.dtype.itemsize <= 2 else tensor


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    if not tensor.is_contiguous() and not torch.compiler.is_compiling():
        with suppress(RuntimeError):
            return tensor.view(shape)
    return contiguous(tensor).view(shape)


def scaled(tensor: Tensor, factor: Number | None) -> Tensor:
    """`tensor` times the conjugate of an op's coefficient."""
    if factor is None or factor == 1:
        return tensor
    if tensor.dtype in FLOAT8:  # It may yet be summed over a broadcast.
        tensor = wide(tensor)
    return mul(tensor, factor.conjugate() if isinstance(factor, complex) else factor)


def summed_dims(grad: Tensor, shape: Sequence[int]) -> list[int]:
    """Those along which an operand of this shape was broadcast."""
    added = grad.ndim - len(shape)
    repeated = [added + n for n, size in enumerate(shape) if type(size) is int and size == 1]
    return [*range(added), *(dim for dim in repeated if grad.shape[dim] != 1)]


def fitted(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The gradient of an operand of this shape, from that of the operand as it was broadcast."""
    is_plain = type(grad) is Tensor  # A traced one may have sizes that must not be compared.
    if is_plain and grad.shape == shape and grad.dtype is dtype and grad.device == device:
        return grad
    if grad.ndim < len(shape):
        grad = grad[(None,) * (len(shape) - grad.ndim)]
    if dims := summed_dims(grad, shape):
        summed_in = promoted(grad.dtype, dtype)
        grad = sum(grad, dims, True, dtype=None if summed_in is grad.dtype else summed_in)
        grad = grad.view(shape)
    grad = as_dtype(grad, dtype)
    return grad if grad.device == device else grad.to(device)
