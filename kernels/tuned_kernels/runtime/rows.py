"""Tensors seen as rows, for the ops that work along some of their dimensions."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer
from tuned_kernels.runtime.layout import Dim, broadcast_strides, make_dims, merge_neighbours
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo


@dataclass(frozen=True)
class Rows:
    """`count` rows of `width` elements. Dimensions `across` pick a row, and `along` run through it.

    Both are merged and innermost first, with a stride for each of `tensors`. The first tensor
    leads: its memory order is the order of the rows.
    """

    tensors: tuple[TensorInfo, ...]
    across: tuple[Dim, ...]
    along: tuple[Dim, ...]

    @classmethod
    def of(
        cls, tensors: Sequence[TensorInfo], dims: Collection[int], *, in_order: bool = True
    ) -> Rows:
        """The rows that run along `dims` of the first tensor.

        Outside `dims` the others broadcast to it. Along them they may have any size, as the result
        of `topk` does. `in_order` numbers a row's elements as `flatten` would, and not as they lie.
        """
        shape = tensors[0].shape
        strides = (_strides(each, shape, dims) for each in tensors)
        every = list(enumerate(make_dims(shape, *strides)))[::-1]
        along = [dim for number, dim in every if number in dims]
        across = _as_they_lie(dim for number, dim in every if number not in dims)
        along = along if in_order else _as_they_lie(along)
        return cls(tuple(tensors), _merged(across, len(tensors)), _merged(along, len(tensors)))

    @cached_property
    def count(self) -> int:
        return math.prod(dim.size for dim in self.across)

    @cached_property
    def width(self) -> int:
        return math.prod(dim.size for dim in self.along)

    @cached_property
    def indexer(self) -> Indexer:
        """32 bits also hold any row's number and any column's, with room to count past them."""
        is_small = max(self.count, self.width) < 2**30
        return Indexer.for_tensors(*self.tensors) if is_small else Indexer(64)

    @property
    def is_outer(self) -> bool:
        """Whether the lead's neighbours in memory belong to different rows."""
        return _closeness(self.across[0]) < _closeness(self.along[0])

    def shapes(self) -> list[Argument]:
        """The `Shape` across the rows, and then the one along them."""
        return [
            self.indexer.shape([dim.size for dim in dims]) for dims in (self.across, self.along)
        ]

    def argument(self, tensor: TensorInfo | None, element: str | None = None) -> Argument:
        """A `RowTensor` of `include/rows.cuh`, or `Absent` for None."""
        if tensor is None:
            return ABSENT
        return self.indexer.view("RowTensor", tensor, self.strides(tensor), element)

    def strides(self, tensor: TensorInfo) -> tuple[list[int], list[int]]:
        """Across the rows, and along them."""
        number = self.tensors.index(tensor)
        across, along = (
            [dim.strides[number] for dim in dims] for dims in (self.across, self.along)
        )
        return across, along

    def pack(self, *tensors: TensorInfo) -> int:
        """The most neighbours in a row that one aligned access takes, in each of `tensors`."""
        pack = math.gcd(self.along[0].size, WIDEST_ACCESS)
        for tensor in tensors:
            across, (inner, *outer) = self.strides(tensor)
            size = tensor.dtype.itemsize
            aligned = math.gcd(WIDEST_ACCESS // size, tensor.phase // size, *across, *outer)
            pack = min(pack, aligned if inner == 1 else 1)
        return pack

    def transposed(self) -> Rows:
        """The columns as rows. Its `pack` is the number of neighbouring rows in one access."""
        return replace(self, across=self.along, along=self.across)


def _strides(tensor: TensorInfo, shape: Sequence[int], dims: Collection[int]) -> tuple[int, ...]:
    own = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
    sizes = [own[n] if n in dims and own[n] != 1 else size for n, size in enumerate(shape)]
    strides = broadcast_strides(tensor, sizes)
    return tuple(0 if size == 1 else stride for size, stride in zip(own, strides, strict=True))


def _closeness(dim: Dim) -> float:
    """A repeated dimension goes outermost, so that the innermost can be read in packs."""
    return dim.strides[0] or math.inf


def _as_they_lie(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=_closeness)


def _merged(dims: Iterable[Dim], tensors: int) -> tuple[Dim, ...]:
    return tuple(merge_neighbours(dims)) or (Dim(1, (0,) * tensors),)
