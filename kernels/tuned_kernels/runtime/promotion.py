"""PyTorch's type promotion, and how a number is passed to a kernel."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, slot_value
from tuned_kernels.runtime.operands import Operand, ScalarInfo, TensorInfo

Encoder = Callable[[Any], object]


def kind(dtype: torch.dtype) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex. Casts may only go up."""
    if dtype.is_complex:
        return 3
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def promote(op: str, operands: Sequence[Operand]) -> torch.dtype:
    """`torch.result_type`: 0-d tensors, and then numbers, count only if of a higher kind."""
    tiers = [[each.dtype for each in operands if _tier(each) == tier] for tier in range(3)]
    try:
        promoted = [dtypes.promoted(*tier) for tier in tiers if tier]
        return reduce(lambda weak, strong: _combine(strong, weak), reversed(promoted))
    except RuntimeError:
        found = " and ".join(f"{dtypes.name(each.dtype)} ({each.name})" for each in operands)
        raise RuntimeError(f"{op}: {found} have no common dtype. Cast one first.") from None


def _tier(operand: Operand) -> int:
    if isinstance(operand, TensorInfo):
        return 0 if operand.shape else 1
    return 1 if operand.is_tensor else 2


def _combine(strong: torch.dtype, weak: torch.dtype) -> torch.dtype:
    if kind(weak) <= kind(strong):
        return strong
    if weak.is_complex and strong in dtypes.FLOAT8:
        return torch.complex64
    if weak.is_complex:
        return strong.to_complex() if strong.is_floating_point else weak
    return dtypes.promoted(strong, weak)


def drops_imaginary(operands: Sequence[Operand], dtype: torch.dtype) -> bool:
    """Whether converting some tensor to `dtype` does. A bool tests both parts."""
    tensors = (each for each in operands if isinstance(each, TensorInfo) or each.is_tensor)
    return kind(dtype) in (1, 2) and any(each.dtype.is_complex for each in tensors)


def warn_of_imaginary() -> None:
    """In PyTorch's words, so that a filter of its warning applies."""
    warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=6)


def scalar_argument(scalar: ScalarInfo, dtype: torch.dtype) -> Argument:
    """The kernel parameter for a number that is used as a `dtype`: the widest type of its kind."""
    ctype, code, alignment = _PASSED_AS[kind(dtype)]
    return Argument(ctype, ((code, slot_value(scalar.slot)),), alignment)


_PASSED_AS = (("i64", "Q", 8), ("i64", "Q", 8), ("double", "d", 8), ("Complex<double>", "16s", 16))


def scalar_encoder(op: str, scalar: ScalarInfo, dtype: torch.dtype, *, must_fit: bool) -> Encoder:
    """The function that turns each call's number into the value of its `scalar_argument`."""
    encode: Encoder = (_encode_bool, _encode_integer, float, _encode_complex)[kind(dtype)]
    is_integer = kind(scalar.dtype) == 1
    low, high = _range(dtype) if must_fit and not scalar.is_tensor else (-math.inf, math.inf)
    is_narrowed = kind(scalar.dtype) == 3 and kind(dtype) in (1, 2)

    if not (scalar.is_tensor or is_integer or is_narrowed or high < math.inf):
        return encode

    def checked(value: Any) -> object:
        if scalar.is_tensor:
            value = number_in(value)
        if is_integer and not -(2**63) <= value < 2**64:
            raise OverflowError(f"{op}: {scalar.name}={value} does not fit in 64 bits")
        if is_narrowed and (scalar.is_tensor or not value.imag):
            value = value.real
        elif is_narrowed:
            raise RuntimeError(f"{op}: {scalar.name}={value} is complex, not {dtypes.name(dtype)}")
        fits = low <= value.real <= high and low <= value.imag <= high
        if not fits and (kind(dtype) == 1 or _is_finite(value)):
            raise RuntimeError(f"{op}: {scalar.name}={value} overflows {dtypes.name(dtype)}")
        return encode(value)

    if scalar.is_tensor or not is_integer:
        return checked
    least, most = max(low, -(2**63)), min(high, 2**64 - 1)
    return lambda value: encode(value) if least <= value <= most else checked(value)


def wide_encoder(op: str, scalar: ScalarInfo) -> Encoder:
    """For an integer that is passed in 128 bits, where -1 and 2^64 - 1 are two numbers."""

    def encode(value: Any) -> bytes:
        number = int(number_in(value) if scalar.is_tensor else value)
        if not -(2**63) <= number < 2**64:
            raise OverflowError(f"{op}: {scalar.name}={value} does not fit in 64 bits")
        return number.to_bytes(16, "little", signed=True)

    return encode


def number_in(tensor: torch.Tensor) -> Any:
    """As `item`, which would have torch copy a conjugated or negated view."""
    if tensor.is_conj():
        return number_in(tensor.conj()).conjugate()
    return -compat.neg_view(tensor).item() if tensor.is_neg() else tensor.item()


def _range(dtype: torch.dtype) -> tuple[float, float]:
    """The finite numbers that PyTorch takes for a `dtype`."""
    if kind(dtype) == 1:
        limits = torch.iinfo(dtype)
        return limits.min or -limits.max, limits.max
    if kind(dtype) > 1 and dtype.to_real() is not torch.float64:
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    return -math.inf, math.inf


def _is_finite(value: Any) -> bool:
    return math.isfinite(value.real) and math.isfinite(value.imag)


def _encode_bool(value: Any) -> int:
    return int(bool(value))


def _encode_integer(value: Any) -> int:
    return int(value) % 2**64


def _encode_complex(value: Any) -> bytes:
    return struct.pack("dd", value.real, value.imag)
