"""The elements of a tensor that a call names: what a gather reads and a scatter writes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tuned_kernels.runtime.errors import IndexOutOfRange
from tuned_kernels.runtime.operands import TensorInfo, check_index_dtype


class Run(NamedTuple):
    """A dimension of the places that moves along the tensor's `dim`, `step` at a time."""

    dim: int
    step: int = 1


class Pick(NamedTuple):
    """An index into the tensor's `dim`, with a stride for each dimension of the places.

    It begins `start` elements into `indices`, which makes it one column of a table of coordinates.
    """

    dim: int
    indices: TensorInfo
    strides: Sequence[int]
    start: int = 0


@dataclass(frozen=True)
class Places:
    """An array of places in a tensor. It is free of the tensor's strides, so it fits a copy too.

    Each dimension has a run, or None where only `picks` tell its places apart. `starts` holds the
    position at which some of the tensor's dimensions begin, and `fixed` the slot of an integer that
    each call supplies for one. With `wraps`, a negative index counts from the end.
    """

    shape: tuple[int, ...]
    runs: Sequence[Run | None]
    picks: Sequence[Pick]
    wraps: bool = False
    starts: Mapping[int, int] = field(default_factory=dict)
    fixed: Mapping[int, int] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def strides_in(self, tensor: TensorInfo) -> tuple[int, ...]:
        return tuple(tensor.strides[run.dim] * run.step if run else 0 for run in self.runs)

    def varies_index(self, dim: int) -> bool:
        """Whether places that differ in `dim` may be one and the same element."""
        return self.runs[dim] is None or any(pick.strides[dim] for pick in self.picks)

    def check(self, op: str, tensor: TensorInfo) -> None:
        """Refuses indices that no values could make right."""
        for dim, index, *_ in self.picks if self.count else ():
            check_index_dtype(op, index)
            if tensor.shape[dim] == 0:
                raise IndexOutOfRange(
                    f"{op}: every entry of {index.name} is out of range, as dimension {dim} of "
                    f"{tensor.name} has size 0"
                )


def with_a_dim(tensor: TensorInfo) -> TensorInfo:
    """As in PyTorch, a 0-d tensor counts as a vector of one element."""
    return tensor if tensor.shape else replace(tensor, shape=(1,), strides=(1,))


def check_covers(op: str, tensor: TensorInfo, index: TensorInfo, apart_from: int | None) -> None:
    """`tensor` must have an element for each of `index`'s, leaving one dimension aside."""
    own, needed = with_a_dim(tensor).shape, with_a_dim(index).shape
    shapes = f"{op}: index has shape {list(index.shape)} and {tensor.name} {list(tensor.shape)}"
    if len(own) != len(needed):
        raise RuntimeError(f"{shapes}, and they must have the same number of dimensions")
    for dim, (size, least) in enumerate(zip(own, needed, strict=True)):
        if dim != apart_from and size < least:
            raise RuntimeError(f"{shapes}, so index is too large in dimension {dim}")


def elements_along(op: str, tensor: TensorInfo, dim: int, index: TensorInfo) -> Places:
    """One place for each element of `index`, which gives its position in `dim`."""
    if index.numel == 0:  # PyTorch then asks nothing of it.
        return Places(index.shape, [None] * len(index.shape), [])
    check_covers(op, tensor, index, apart_from=dim)
    runs = [None if each == dim else Run(each) for each in range(len(index.shape))]
    return Places(index.shape, runs, [Pick(dim, index, index.strides)])


def slices_along(tensor: TensorInfo, dim: int, index: TensorInfo) -> Places:
    """A whole slice for each element of `index`, whose dimensions stand in place of `dim`."""
    before, after = range(dim), range(dim + 1, len(tensor.shape))
    return Places(
        (*tensor.shape[:dim], *index.shape, *tensor.shape[dim + 1 :]),
        [*map(Run, before), *[None] * len(index.shape), *map(Run, after)],
        [Pick(dim, index, (*[0] * len(before), *index.strides, *[0] * len(after)))],
    )
