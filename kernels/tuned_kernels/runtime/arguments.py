"""Kernel arguments: built once per plan, and packed into one buffer at each launch."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.operands import TensorInfo

# All the parameters of one kernel must fit in this.
MAX_PARAMETER_BYTES = 4096


class Variable(str):
    """The name, in a plan's function, of a value that differs from call to call."""


class Computed(Variable):
    """What `function` makes of a variable, at each call."""

    function: Callable[[Any], object]

    @classmethod
    def by(cls, function: Callable[[Any], object], variable: Variable) -> Computed:
        computed = cls(variable)
        computed.function = function
        return computed


def slot_value(slot: int, offset_bytes: int = 0) -> Variable:
    """The address or number of the operand, output or scratch buffer in `slot`."""
    return Variable(f"slot{slot} + {offset_bytes}" if offset_bytes else f"slot{slot}")


@dataclass(frozen=True)
class FaultRecordAddress:
    """Stands for the address of a record of faults, which the back end chooses.

    An op whose fault `is_awaited` calls `awaited_fault.wait()` after its launches.
    """

    is_awaited: bool = False


# A `struct` format code, and what fills it.
Field = tuple[str, int | bytes | Variable | FaultRecordAddress]


@dataclass(frozen=True)
class Argument:
    """One kernel parameter. Its fields mirror the C++ type's, in order."""

    ctype: str
    fields: tuple[Field, ...]
    alignment: int = 8


def u32(value: int) -> Argument:
    return Argument("u32", (("I", value),), 4)


def u64(value: int) -> Argument:
    return Argument("u64", (("Q", value),))


def i64(value: int) -> Argument:
    return Argument("i64", (("q", value),))


def f64(value: float) -> Argument:
    return Argument("double", (("8s", struct.pack("d", value)),))


def compound(ctype: str, *members: Argument) -> Argument:
    """A struct of `members`, padded as C++ pads it."""
    alignment = max(member.alignment for member in members)
    fields, _ = _placed([*members, Argument("", (), alignment)])
    return Argument(ctype, tuple(fields), alignment)


# Stands for an optional tensor that was not given: `Absent` in `include/rows.cuh`.
ABSENT = Argument("Absent", (("B", 0),), 1)


def pointer(ctype: str, slot: int, offset_bytes: int = 0) -> Argument:
    return Argument(f"{ctype}*", (("Q", slot_value(slot, offset_bytes)),))


def bounds(op_id: int, size: int, *, is_awaited: bool = False) -> Argument:
    """`Bounds` in `include/bounds.cuh`."""
    return Argument("Bounds", (("Q", FaultRecordAddress(is_awaited)), ("q", op_id), ("q", size)))


@dataclass(frozen=True)
class Indexer:
    """Builds the types of `include/layout.cuh` for one width of offset.

    Ranks are padded to a power of two, and sizes and strides are run-time values, so that a new
    shape seldom needs a new kernel.
    """

    bits: int

    @classmethod
    def for_tensors(cls, *tensors: TensorInfo) -> Indexer:
        return cls(32 if max(tensor.span for tensor in tensors) < 2**31 else 64)

    def offset(self, value: int) -> Argument:
        return Argument(f"u{self.bits}", self._fields(value), self.bits // 8)

    def divisor(self, size: int) -> Argument:
        fields = self._fields(*self._divisor(size))
        return Argument(f"Divisor<u{self.bits}>", fields, self.bits // 8)

    def shape(self, sizes: Sequence[int]) -> Argument:
        padded = _pad(sizes, 1)
        divisors = (number for size in padded for number in self._divisor(size))
        fields = self._fields(math.prod(sizes), *divisors)
        return Argument(f"Shape<u{self.bits}, {len(padded)}>", fields, self.bits // 8)

    def tensor(
        self, tensor: TensorInfo, strides: Sequence[int], element: str | None = None
    ) -> Argument:
        """`tensor` seen through `strides`, as elements of its dtype or else of type `element`."""
        return self.view("Tensor", tensor, [strides], element)

    def view(
        self,
        template: str,
        tensor: TensorInfo,
        strides: Sequence[Sequence[int]],
        element: str | None = None,
    ) -> Argument:
        """A type laid out as `Tensor` is, but with any number of arrays of strides."""
        padded = [_pad(each, 0) for each in strides]
        parameters = [element or dtypes.stored_ctype(tensor.dtype), f"u{self.bits}"]
        parameters += [str(len(each)) for each in padded]
        if tensor.is_lazy:
            parameters += [str(int(tensor.conj)), str(int(tensor.neg))]
        fields = self._fields(*(stride for each in padded for stride in each))
        ctype = f"{template}<{', '.join(parameters)}>"
        return Argument(ctype, (("Q", slot_value(tensor.slot, tensor.start)), *fields))

    def _fields(self, *values: int) -> tuple[Field, ...]:
        # The stride of a dimension of size 1 may be anything, and is only ever multiplied by zero.
        code = "I" if self.bits == 32 else "Q"
        return tuple((code, value % 2**self.bits) for value in values)

    def _divisor(self, size: int) -> tuple[int, int, int]:
        shift = (size - 1).bit_length()
        return size, ((2**shift - size) << self.bits) // max(size, 1) + 1, shift


def padded_rank(rank: int) -> int:
    return 1 << (max(rank, 1) - 1).bit_length()


def _pad(values: Sequence[int], filler: int) -> list[int]:
    return [*values, *[filler] * (padded_rank(len(values)) - len(values))]


def lay_out(
    arguments: Sequence[Argument], fault_record: Callable[[bool], int | Variable]
) -> tuple[list[Field], int]:
    """The fields of a kernel's parameter buffer, padding included, and its size in bytes."""
    fields, size = _placed(arguments)
    return [
        (code, fault_record(value.is_awaited) if isinstance(value, FaultRecordAddress) else value)
        for code, value in fields
    ], size


def offsets(arguments: Sequence[Argument]) -> tuple[int, ...]:
    """Where each argument starts in that buffer."""
    return tuple(
        _placed([*arguments[:number], Argument("", (), argument.alignment)])[1]
        for number, argument in enumerate(arguments)
    )


def _placed(arguments: Sequence[Argument]) -> tuple[list[Field], int]:
    fields: list[Field] = []
    size = 0

    def align(alignment: int) -> None:
        nonlocal size
        if gap := -size % alignment:
            fields.append((f"{gap}s", b""))
            size += gap

    for argument in arguments:
        align(argument.alignment)
        fields += argument.fields
        size += sum(struct.calcsize(code) for code, _ in argument.fields)
        align(argument.alignment)
    return fields, size
