"""An `index_select` call in canonical form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tuned_kernels.runtime import arguments, dtypes, faults
from tuned_kernels.runtime.arguments import Argument, Indexer
from tuned_kernels.runtime.layout import Dim
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.variant import Features, Problem

SECTOR_BYTES = 32  # The least that L2 moves.


class Items(NamedTuple):
    """The problem's dimensions, counted in items of C++ type `ctype` and `size` bytes."""

    ctype: str
    size: int
    picked: Dim
    others: Sequence[Dim]


@dataclass(frozen=True, kw_only=True)
class SelectProblem(Problem):
    """`picked` is the selected dimension, with the index's length. `unpicked` are the rest, merged.

    Each holds the output's stride and then the source's.
    """

    op: str
    source: TensorInfo
    index: TensorInfo
    source_rows: int
    picked: Dim
    unpicked: Sequence[Dim]

    @cached_property
    def indexer(self) -> Indexer:
        return Indexer.for_tensors(self.output, self.source, self.index)

    @property
    def index_stride(self) -> int:
        return self.index.strides[0] if self.index.shape else 0

    @property
    def bounds(self) -> Argument:
        return arguments.bounds(faults.op_id(self.op), self.source_rows)

    @cached_property
    def elements(self) -> Items:
        dtype, is_lazy = self.source.dtype, self.source.is_lazy or self.output.is_lazy
        ctype = dtypes.stored_ctype(dtype) if is_lazy else f"Word<{dtype.itemsize}>"
        return Items(ctype, dtype.itemsize, self.picked, self.unpicked)

    @cached_property
    def words(self) -> Items | None:
        """The widest words that the rows can be cut into, if both tensors' rows are contiguous."""
        is_lazy = self.source.is_lazy or self.output.is_lazy
        if is_lazy or not self.unpicked or self.unpicked[0].strides != (1, 1):
            return None
        row, *outer = self.unpicked
        itemsize = self.source.dtype.itemsize
        steps = [row.size, *(stride for dim in (self.picked, *outer) for stride in dim.strides)]
        size = math.gcd(
            WIDEST_ACCESS, self.source.phase, self.output.phase, *(n * itemsize for n in steps)
        )

        def in_words(dim: Dim) -> Dim:
            return Dim(dim.size, tuple(stride * itemsize // size for stride in dim.strides))

        unpicked = [Dim(row.size * itemsize // size, (1, 1)), *map(in_words, outer)]
        return Items(f"Word<{size}>", size, in_words(self.picked), unpicked)

    @cached_property
    def row_bytes(self) -> int:
        """The length of the contiguous runs that are copied."""
        return (self.unpicked[0].size if self.words else 1) * self.source.dtype.itemsize

    @property
    def waves(self) -> float:
        """How many times the card is filled by a thread for each word, or else for each element."""
        size = (self.words or self.elements).size
        return self.output.numel * self.output.dtype.itemsize / size / self.card.wave_threads

    def features(self) -> Features:
        runs = math.prod(dim.size for dim in self.unpicked[1 if self.words else 0 :])
        return Features(
            "select/1",
            [self.source.dtype, self.index.dtype],
            {"word": self.words.size if self.words else None},
            {
                "row_bytes": self.row_bytes,
                "source_rows": self.source_rows,
                "picks": self.picked.size,
                "batch": runs,
            },
        )
