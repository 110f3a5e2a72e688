"""Turning the arguments that shape a plan into plain, hashable values, at each call."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection
from functools import cache, lru_cache
from operator import index
from typing import Any, TypeAlias

import numpy
import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.operands import Number, ScalarInfo
from tuned_kernels.runtime.promotion import Encoder, number_in, scalar_encoder

Device: TypeAlias = torch.device | str | int

# While a call is traced, a size may be symbolic. Reading it would fix it.
_INTEGERS = (int, torch.SymInt)
_PLAIN_NUMBERS: Any = (int, float, bool, complex, torch.SymInt, torch.SymFloat)


def integer(op: str, name: str, value: Any) -> int:
    try:
        return value if type(value) in _INTEGERS else index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, not {type(value).__name__}") from None


def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    """A sequence of integers. A lone integer stands for a sequence of one."""
    listed = values if isinstance(values, (tuple, list)) else (values,)
    try:
        return tuple([each if type(each) in _INTEGERS else index(each) for each in listed])
    except TypeError:
        raise TypeError(f"{op}: {name} must be a sequence of integers, not {values!r}") from None


def is_switched_on(variable: str) -> bool:
    """Whether an environment variable is set, to anything but 0."""
    return os.environ.get(variable, "0") not in ("", "0")


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | numpy.bool_):
        raise TypeError(f"{op}: {name} must be a bool, not {type(value).__name__}")
    return bool(value)


def detached(input: Any) -> Any:
    """For an op whose result has no gradient to lose."""
    return input.detach() if getattr(input, "requires_grad", False) else input


def number(op: str, name: str, value: Any) -> Number:
    """A Python number. A 0-d tensor is read, which waits for its device."""
    if type(value) in _PLAIN_NUMBERS:
        return value
    if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{op}: {name} requires grad, and this op has no backward")
    if isinstance(value, torch.Tensor | numpy.generic) and not value.shape:
        value = number_in(value) if isinstance(value, torch.Tensor) else value.item()
    if not isinstance(value, _PLAIN_NUMBERS):
        raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
    return value


def real(op: str, name: str, value: Any) -> float:
    found = number(op, name, value)
    if isinstance(found, complex):
        raise TypeError(f"{op}: {name} must be a real number, not {found}")
    return float(found)


def number_encoder(op: str, value: ScalarInfo, dtype: torch.dtype) -> Encoder:
    """Encodes a number that a kernel converts to `dtype`, and refuses one that does not fit."""
    if not dtypes.is_convertible(dtype):
        raise NotImplementedError(f"{op}: {value.name} cannot be converted to {dtypes.name(dtype)}")
    return scalar_encoder(op, value, dtype, must_fit=True)


def dtype_for(op: str, dtype: Any, out: Any, inferred: torch.dtype) -> torch.dtype:
    """The dtype of a new tensor: as asked, else that of `out`, else what its values suggest."""
    if dtype is None:
        return getattr(out, "dtype", inferred)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: dtype must be a torch.dtype, not {dtype!r}")
    return dtype


def device_for(op: str, device: Device | None, out: Any) -> torch.device:
    """The device of a new tensor, as its `.device` will name it."""
    if device is None:
        device = out.device if isinstance(out, torch.Tensor) else _default_device()
    try:
        found = _parsed(device)
    except (RuntimeError, TypeError) as error:
        raise type(error)(f"{op}: device is {device}: {error}") from None
    return _gpu(torch.cuda.current_device()) if found is None else found


def _default_device() -> Device:
    """`torch.device(...)` blocks are function modes, and searching those is slow."""
    has_modes = compat.len_function_stack()
    return torch.get_default_device() if has_modes else compat.get_default_device()


@lru_cache(maxsize=64, typed=True)
def _parsed(name: Device) -> torch.device | None:
    """None stands for whichever GPU is current."""
    device = torch.device(name)
    if device.type == "cuda":
        return None if device.index is None else device
    if device.type != "cpu":
        raise RuntimeError("kernels run on CUDA tensors or emulate CPU ones")
    return torch.device("cpu")


@cache
def _gpu(number: int) -> torch.device:
    return torch.device("cuda", number)


def device_type(function: str, device: Any) -> str:
    try:
        kind = torch.device(device).type
    except (RuntimeError, TypeError):
        kind = None
    if kind not in ("cuda", "cpu"):
        raise ValueError(f'{function}: device must be "cuda" or "cpu", not {device!r}')
    return kind


def names_among(function: str, argument: str, given: Any, known: Collection[str]) -> set[str]:
    """One name, or a collection of them."""
    if not isinstance(given, Collection):
        raise TypeError(f"{function}: {argument} must hold names, not be {type(given).__name__}")
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if not isinstance(name, str) or name not in known:
            hint = offer(difflib.get_close_matches(str(name), known), known)
            raise ValueError(f"{function}: {argument} has the unknown name {name!r}. {hint}")
    return set(names)


def offer(nearest: Collection[str], known: Collection[str]) -> str:
    """A sentence for a misspelt name: the `nearest` names, or all if none is near."""
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from {', '.join(sorted(known))}."
