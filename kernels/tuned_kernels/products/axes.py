"""A product's four axes, and each tensor as it lies along them. See `operands.cuh`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, compound, pointer
from tuned_kernels.runtime.layout import Dim, merge_neighbours
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import instantiate


class Loop(NamedTuple):
    """One dimension, with the stride of each role that moves along it, such as "a" or "out"."""

    size: int
    strides: Mapping[str, int]


def merged(loops: Sequence[Loop], *roles: str) -> list[Dim]:
    dims = (Dim(loop.size, tuple(loop.strides.get(role, 0) for role in roles)) for loop in loops)
    return merge_neighbours(dims) or [Dim(1, (0,) * len(roles))]


def count(loops: Sequence[Loop]) -> int:
    return math.prod(loop.size for loop in loops)


class Axes(NamedTuple):
    """Each has its dimensions innermost first."""

    batch: tuple[Loop, ...]
    m: tuple[Loop, ...]
    n: tuple[Loop, ...]
    k: tuple[Loop, ...]

    def folded(self) -> Axes:
        """Matrices that share an operand and lie end to end become one tall, or wide, matrix."""
        batch, m, n = list(self.batch), self.m, self.n
        for loop in self.batch:
            if loop.size != 1 and _continues(m, loop, "b"):
                m = (*m, loop)
            elif loop.size != 1 and _continues(n, loop, "a"):
                n = (*n, loop)
            else:
                continue
            batch.remove(loop)
        return Axes(tuple(batch), m, n, self.k)


def _continues(axis: Sequence[Loop], loop: Loop, shared: str) -> bool:
    roles = "a", "b", "out"
    return not loop.strides.get(shared) and len(merged([*axis, loop], *roles)) == 1


class Border(NamedTuple):
    """An image's padding and size, in x and in y. Those two are roles in the loops."""

    padding: tuple[int, int]
    size: tuple[int, int]
    start: int  # The offset that the padded image's first element would have.


@dataclass(frozen=True)
class Matrices:
    """A tensor along three of the axes. A dimension's first stride is the tensor's own."""

    tensor: TensorInfo
    batch: list[Dim]
    rows: list[Dim]
    columns: list[Dim]
    border: Border | None = None

    @classmethod
    def of(
        cls,
        tensor: TensorInfo,
        role: str,
        axes: Sequence[Sequence[Loop]],
        border: Border | None = None,
    ) -> Matrices:
        batch, rows, columns = (merged(axis, role, *("xy" if border else "")) for axis in axes)
        return cls(tensor, batch, rows, columns, border)

    @cached_property
    def is_by_column(self) -> bool:
        """Whether its neighbours in memory are in one row. A filter's few taps do not count."""
        down, right = (dims[0].strides[0] or math.inf for dims in (self.rows, self.columns))
        return right < down and (len(self.columns) == 1 or self.columns[0].size >= 4)

    @cached_property
    def pack(self) -> int:
        """The neighbours in one access: 16 bytes of them, or else one."""
        widest = WIDEST_ACCESS // self.tensor.dtype.itemsize
        return widest if self.alignment(self.is_by_column) == widest else 1

    def alignment(self, by_column: bool) -> int:
        """The most neighbours, along one axis, that an aligned access takes."""
        along, across = (self.columns, self.rows) if by_column else (self.rows, self.columns)
        (size, (step, *moves)), *others = (*along, *across, *self.batch)
        itemsize = self.tensor.dtype.itemsize
        starts = self.tensor.phase // itemsize, self.border.start if self.border else 0
        strides = (dim.strides[0] for dim in others)
        aligned = math.gcd(WIDEST_ACCESS // itemsize, size, *starts, *strides)
        return aligned if step == 1 and not any(moves) else 1

    def elements(self, indexer: Indexer) -> Argument:
        tensor, axes = self.tensor, (self.batch, self.rows, self.columns)
        element, offset = dtypes.stored_ctype(tensor.dtype), f"u{indexer.bits}"
        ctype = instantiate("Matrices", element, offset, *map(len, axes), tensor.conj, tensor.neg)
        numbers = (number for dims in axes for number in _axis(dims, indexer))
        return compound(ctype, pointer(element, tensor.slot, tensor.start), *numbers)

    def operand(self, indexer: Indexer) -> Argument:
        members = self.elements(indexer), self._border(indexer)
        return compound(instantiate("Operand", self.pack, self.is_by_column, *members), *members)

    def broadcast(self, indexer: Indexer, widest: int) -> Argument:
        moves = (any(dim.strides[0] for dim in dims) for dims in (self.rows, self.columns))
        elements, pack = self.elements(indexer), math.gcd(self.alignment(by_column=True), widest)
        return compound(instantiate("Broadcast", *moves, pack, elements), elements)

    def _border(self, indexer: Indexer) -> Argument:
        if self.border is None:
            return ABSENT
        numbers = []
        for role, padding, size in zip((1, 2), *self.border[:2], strict=True):
            numbers += [*(dim.strides[role] for dim in (*self.rows, *self.columns)), -padding, size]
        ctype = instantiate("Border", f"u{indexer.bits}", len(self.rows), len(self.columns))
        return compound(ctype, *map(indexer.offset, (*numbers, self.border.start)))


def _axis(dims: Sequence[Dim], indexer: Indexer) -> list[Argument]:
    sizes = [dim.size for dim in dims]
    strides = (indexer.offset(dim.strides[0]) for dim in dims)
    return [indexer.offset(math.prod(sizes)), *map(indexer.divisor, sizes), *strides]
