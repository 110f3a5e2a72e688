"""Prefix sums of a vector of any length, the same bit for bit in every run.

`Offsets` is an op to call from Python. `PrefixSum` gives the launches, for a variant that has a
scan among its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, pointer, u64
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    require_tensor,
)
from tuned_kernels.runtime.sources import Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR
from tuned_kernels.scan.tiling import ROWS_SOURCE, RowTiles, Terms


@dataclass(frozen=True)
class PrefixSum:
    """Sums `count` elements of dtype `source`, `stride` apart, into a dense vector of `result`.

    There are `count + 1` outputs, from zero to the total, and they start at a multiple of 16 bytes.
    A block has up to `threads` threads.
    """

    count: int
    source: torch.dtype
    result: torch.dtype = torch.int64
    stride: int = 1
    threads: int = 256

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch buffer to ask for. It need not be zeroed."""
        return self._tiles.tiling.workspace_bytes

    def launches(self, source: Argument, result: Argument, workspace_slot: int) -> list[Launch]:
        """`source` and `result` are pointers, which may be equal if their elements are alike."""
        tensors = [
            Indexer(64).shape([1]),
            _only_row(source, self.source, self.stride),
            _only_row(result, self.result, 1),
        ]
        return self._tiles.launches(tensors, [u64(self.count), u64(self.count + 1)], workspace_slot)

    @property
    def _tiles(self) -> RowTiles:
        terms = Terms("Sum", self.source, self.result, exclusive=True)
        packs = ceil_div(self.count + 1, terms.widest_pack)
        return RowTiles(terms, 1, packs, self.threads, rounds=7, chained=True)


def _only_row(start: Argument, dtype: torch.dtype, stride: int) -> Argument:
    ctype = instantiate("RowTensor", dtypes.stored_ctype(dtype), "u64", 1, 1)
    return compound(ctype, start, u64(0), u64(stride))


@dataclass(frozen=True, kw_only=True)
class _OffsetsProblem(Problem):
    counts: TensorInfo

    def scan(self, config: Config) -> PrefixSum:
        counts = self.counts
        stride = counts.strides[0] if counts.shape else 1
        return PrefixSum(counts.numel, counts.dtype, stride=stride, **config)

    def features(self) -> Features:
        traits = {"packed": self.counts.strides == (1,) and not self.counts.phase}
        return Features("scan/1", [self.counts.dtype], traits, {"elements": self.counts.numel})


class _Chained(Variant[_OffsetsProblem]):
    name = "chained"
    source, other_sources = ROWS_SOURCE, (CLEAR,)
    space = {"threads": (128, 256)}

    def default(self, problem: _OffsetsProblem) -> Config:
        return {"threads": 256}

    def scratch(self, problem: _OffsetsProblem, config: Config) -> list[int]:
        return [problem.scan(config).workspace_bytes]

    def launches(self, problem: _OffsetsProblem, config: Config) -> list[Launch]:
        source, result = (pointer("void", each.slot) for each in (problem.counts, problem.output))
        return problem.scan(config).launches(source, result, problem.scratch_slot(0))


class Offsets(Op[_OffsetsProblem]):
    """Where each of several runs starts, given their lengths. Each user declares its own:

        _offsets = Offsets("repeat_interleave/starts")
        _offsets(torch.tensor([2, 0, 3]))  # int64 [0, 2, 2, 5]

    `counts` is a vector, or a 0-d tensor, of integers or bools. The caller has checked that.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, operands=("counts",), variants=(_Chained(),))

    def __call__(self, counts: torch.Tensor) -> torch.Tensor:
        return self.run((counts,))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _OffsetsProblem:
        counts = require_tensor(self.name, operands[0])
        output = to.describe([counts.numel + 1], [1], torch.int64, counts.device)
        return _OffsetsProblem(output=output, counts=counts)
