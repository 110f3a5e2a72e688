"""The problem that all the order ops share: rows of keys, and what to make of their order."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch

from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer
from tuned_kernels.runtime.operands import Destination, TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import WARP
from tuned_kernels.runtime.variant import Features, Problem
from tuned_kernels.sorting.views import Source, listing

_LINE_BYTES = 128


@dataclass(frozen=True)
class Lines:
    """A result as a short line for each row of the input.

    `across` has a stride for each of the input's dimensions, and `step` runs along a line.
    """

    tensor: TensorInfo
    across: tuple[int, ...]
    step: int

    @classmethod
    def along(cls, tensor: TensorInfo, dim: int) -> Lines:
        """For a result that has the input's rank."""
        return cls(tensor, tensor.strides, tensor.strides[dim] if tensor.shape else 0)


@dataclass(frozen=True, kw_only=True)
class OrderProblem(Problem):
    """Rows run along `dims` of `input`, and each has `count` results."""

    key_prefix: ClassVar[str]

    input: TensorInfo
    dims: Collection[int]
    count: int = 1
    descending: bool = False
    values: Lines | None
    indices: Lines | None = None

    @property
    @abstractmethod
    def results(self) -> Argument:
        """One of the structs of `results.cuh`."""

    def features(self) -> Features:
        traits = {"outer": self.rows.is_outer}
        sizes = {"rows": self.rows.count, "width": self.rows.width, "results": self.count}
        return Features(self.key_prefix, [self.input.dtype], traits, sizes)

    @cached_property
    def rows(self) -> Rows:
        tensors = [self.input, *map(self._starts, filter(None, (self.values, self.indices)))]
        return Rows.of(tensors, self.dims, in_order=False)

    @cached_property
    def moved_bytes(self) -> int:
        return sum(each.numel * each.dtype.itemsize for each in (self.input, *self.outputs))

    def strays(self, lanes: int) -> float:
        """The share of a warp's reads that need a line of their own, if `lanes` take each row."""
        if not self.rows.is_outer:
            return 1 / min(lanes, WARP)
        apart = self.rows.along[0].strides[0] * self.input.dtype.itemsize
        return min(lanes / WARP, 1) * min(apart / _LINE_BYTES, 1)

    def stray_writes(self, lanes: int) -> float:
        """What a thread's share of the results costs, in stray reads.

        Lanes that fill only part of a sector cost several times as much.
        """
        total = 0.0
        for lines in filter(None, (self.values, self.indices)):
            together = min(lanes, WARP) if lines.step == 1 else max(WARP // lanes, 1)
            is_partial = together * lines.tensor.dtype.itemsize < _LINE_BYTES // 4
            total += self.count / lanes / together * (6 if is_partial else 2)
        return total

    @cached_property
    def indexer(self) -> Indexer:
        return Indexer(max(self.rows.indexer.bits, Indexer.for_tensors(*self.outputs).bits))

    @cached_property
    def source(self) -> Source:
        rows, indexer = self.rows, self.indexer
        input = indexer.view("RowTensor", self.input, rows.strides(self.input))
        across, along = (
            indexer.shape([dim.size for dim in dims]) for dims in (rows.across, rows.along)
        )
        keys = Source.keys(input, across, along, self.descending)
        return Source(keys, rows.count, rows.width, self.input.dtype, indexer, self.card)

    def _listing(self) -> Argument:
        values, indices = map(self._written, (self.values, self.indices))
        return listing(values, indices, self.indexer.offset(self.count))

    def _written(self, lines: Lines | None) -> Argument:
        if lines is None:
            return ABSENT
        across, _ = self.rows.strides(self._starts(lines))
        return self.indexer.view("RowTensor", lines.tensor, [across, [lines.step]])

    def _starts(self, lines: Lines) -> TensorInfo:
        """The first element of each line."""
        return replace(lines.tensor, shape=reduced(self.input, self.dims), strides=lines.across)


@dataclass(frozen=True, kw_only=True)
class ListingProblem(OrderProblem):
    """The first `count` of each sorted row."""

    key_prefix = "listing/1"

    @property
    def results(self) -> Argument:
        return self._listing()


def reduced(input: TensorInfo, dims: Collection[int], *, keepdim: bool = True) -> tuple[int, ...]:
    """The input's shape, with `dims` left out or of size 1."""
    sizes = enumerate(input.shape)
    return tuple(1 if dim in dims else size for dim, size in sizes if keepdim or dim not in dims)


def spread(strides: Sequence[int], input: TensorInfo, dims: Collection[int]) -> tuple[int, ...]:
    """A reduced result's strides, as one for each dimension of the input."""
    if len(strides) == len(input.shape):
        return tuple(strides)
    kept = iter(strides)
    return tuple(0 if dim in dims else next(kept) for dim in range(len(input.shape)))


def describe_results(
    to: Destination,
    input: TensorInfo,
    shape: Sequence[int],
    strides: Sequence[int],
    dtypes: Sequence[torch.dtype | None] = (None, torch.int64),
) -> list[TensorInfo]:
    """Results of one shape, by default values and indices. None stands for the input's dtype."""
    results = []
    for number, dtype in enumerate(dtypes):
        destination = to.other(number)
        destination.require_dtype(dtype or input.dtype)
        results.append(destination.describe(shape, strides, dtype or input.dtype, input.device))
    return results
