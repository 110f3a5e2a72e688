"""A kernel's parameters, and checking a call's arguments against them."""

from __future__ import annotations

import numbers
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tuned_kernels.raw.source import Source
from tuned_kernels.raw.tokens import split_at_commas, tokens_of, until_closed
from tuned_kernels.runtime import dtypes

# As `signature.cuh` numbers them.
_KINDS = ("other", "bool", "int", "uint", "float", "half", "bfloat16", "e4m3", "e5m2", "pointer")
_NAMED = {
    "bool": torch.bool,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_C_NAMES = {
    torch.bool: "bool",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
    torch.int8: "char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.uint8: "unsigned char",
    torch.uint16: "unsigned short",
    torch.uint32: "unsigned",
    torch.uint64: "unsigned long long",
}
NULL = bytes(8)


class Parameter:
    """`dtype` is that of the value, or of what a pointer points to. A struct or void has none."""

    def __init__(self, code: int, name: str, kernel: str) -> None:
        self.name, self._blame = name, f"{kernel}: {name}"
        self.is_pointer = bool(code & 1)
        self._kind, self._bytes = _KINDS[code >> 1 & 127], code >> 8
        is_sized = self._kind in ("int", "uint", "float")
        self.dtype: torch.dtype | None = (
            getattr(torch, f"{self._kind}{8 * self._bytes}") if is_sized else _NAMED.get(self._kind)
        )

    @property
    def points_to_pointers(self) -> bool:
        return self._kind == "pointer"

    def bind(self, argument: object) -> Tensor | bytes:
        """A tensor for a pointer, or else the bytes to pass."""
        if self.is_pointer:
            return NULL if argument is None else self._tensor(argument)
        if self.dtype is None:
            return self._struct(argument)
        if isinstance(argument, numpy.generic):
            argument = argument.item()
        if self.dtype.is_floating_point and isinstance(argument, numbers.Real):
            return self._float(float(argument))
        if isinstance(argument, numbers.Integral):
            return self._integer(int(argument))
        wanted = "a number" if self.dtype.is_floating_point else "an integer"
        advice = " Pass its .item()." if isinstance(argument, Tensor) and not argument.ndim else ""
        raise TypeError(
            f"{self._blame} is declared {_C_NAMES[self.dtype]}, so it needs {wanted}, not "
            f"{_described(argument)}.{advice}"
        )

    def _integer(self, value: int) -> bytes:
        assert self.dtype is not None
        if value not in self._range:
            raise OverflowError(
                f"{self._blame} is declared {_C_NAMES[self.dtype]}, which cannot hold {value}"
            )
        return value.to_bytes(self._bytes, "little", signed=value < 0)

    @cached_property
    def _range(self) -> range:
        count = 2 if self._kind == "bool" else 1 << 8 * self._bytes
        return range(-count // 2, count // 2) if self._kind == "int" else range(count)

    def _float(self, value: float) -> bytes:
        if self._kind == "float":
            return struct.pack("f" if self._bytes == 4 else "d", value)
        narrowed = torch.tensor([value], dtype=self.dtype, device="cpu")
        return bytes(narrowed.view(torch.uint8).tolist())

    def _struct(self, argument: object) -> bytes:
        if isinstance(argument, complex) and self._bytes in (8, 16):
            return struct.pack("2f" if self._bytes == 8 else "2d", argument.real, argument.imag)
        if not isinstance(argument, bytes | numpy.ndarray | numpy.generic):
            raise TypeError(
                f"{self._blame} is a struct, so it needs its {self._bytes} bytes as a NumPy value "
                f"or as bytes, not {_described(argument)}"
            )
        packed = argument if isinstance(argument, bytes) else argument.tobytes()
        if len(packed) != self._bytes:
            raise TypeError(f"{self._blame} is a struct of {self._bytes} bytes, not {len(packed)}")
        return packed

    def _tensor(self, argument: Any) -> Tensor:
        if not isinstance(argument, Tensor) and hasattr(argument, "__cuda_array_interface__"):
            if min(argument.__cuda_array_interface__.get("strides") or [0]) < 0:
                raise ValueError(f"{self._blame} has a negative stride. Pass a copy of it.")
            argument = from_dlpack(argument)  # This orders its stream before torch's.
        if not isinstance(argument, Tensor):
            advice = (
                ". Pass the tensor itself, and not its address." if type(argument) is int else ""
            )
            raise TypeError(
                f"{self._blame} is a pointer, so it needs a tensor, a CuPy array or None, not "
                f"{_described(argument)}{advice}"
            )
        if argument.layout != torch.strided or argument.is_conj() or argument.is_neg():
            raise ValueError(
                f"{self._blame} is sparse, or a lazily conjugated or negated view, so its memory "
                "does not hold its values. Pass a plain copy of it."
            )
        if not self._points_to(argument.dtype):
            assert self.dtype is not None
            raise TypeError(
                f"{self._blame} points to {_C_NAMES[self.dtype]}, so it needs a tensor of "
                f"{dtypes.name(self.dtype)}, not {dtypes.name(argument.dtype)}. To pass the bits "
                f"as they are, use .view({self.dtype})."
            )
        return argument

    def _points_to(self, dtype: torch.dtype) -> bool:
        """A pointer to bytes or to a struct takes anything, and an integer's sign is ignored."""
        if self.dtype is None or self.dtype is dtype.to_real():
            return True
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        is_alike = is_integer and dtype.itemsize == self._bytes
        return self._kind in ("int", "uint") and (self._bytes == 1 or is_alike)


def parameters_of(source: Source, codes: Sequence[int]) -> list[Parameter]:
    """The compiler gives the types. The names come from the text, where it shows them plainly."""
    declared = (each for each in _declared_names(source) if len(each) == len(codes))
    names = next(declared, [""] * len(codes))
    return [
        Parameter(code, name or f"argument {number}", source.name)
        for number, (code, name) in enumerate(zip(codes, names, strict=True))
    ]


def bind(kernel: str, parameters: Sequence[Parameter], args: Sequence[Any]) -> list[Tensor | bytes]:
    if len(args) != len(parameters):
        names = ", ".join(each.name for each in parameters)
        raise TypeError(f"{kernel} takes {len(parameters)} arguments ({names}), not {len(args)}")
    return [parameter.bind(argument) for parameter, argument in zip(parameters, args, strict=True)]


def _declared_names(source: Source) -> Iterator[list[str]]:
    words = [each.text for each in tokens_of(source.code)]
    for at, word in enumerate(words[:-1]):
        if word == source.function and words[at + 1] == "(" and words[at - 1] in ("void", ")"):
            parts = split_at_commas(words, range(at + 2, until_closed(words, at + 1)))
            yield [_last_name(words[each] for each in part) for part in parts]


def _last_name(words: Iterable[str]) -> str:
    """Of a declaration such as `const float x[4] = {}`. It is empty if there is only a type."""
    *before, last = re.split(r" [\[=] ", " ".join(words))[0].split() or [""]
    return last if before and last.isidentifier() and not last.startswith("__") else ""


def _described(argument: object) -> str:
    kind = type(argument).__name__
    return f"the {kind} {argument!r}" if isinstance(argument, numbers.Number) else f"a {kind}"
