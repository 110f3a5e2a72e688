"""Prefix sums of a vector of any length, the same bit for bit in every run.

`Offsets` is an op to call from Python. `PrefixSum` gives the launches, for a variant that has a
scan among its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, pointer, u64
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    WIDEST_ACCESS,
    Destination,
    Operand,
    TensorInfo,
    require_tensor,
)
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import clear

_SOURCE = Path(__file__).with_name("scan.cu")


@dataclass(frozen=True)
class PrefixSum:
    """Sums `count` elements of dtype `source`, `stride` apart, into a dense vector of `result`.

    An inclusive sum has `count` outputs. An exclusive one starts with zero and ends with the total,
    so it has `count + 1`. `aligned` promises that both vectors start at a multiple of 16 bytes. A
    block has `threads` threads, and each takes `items` elements.
    """

    count: int
    source: torch.dtype
    result: torch.dtype = torch.int64
    exclusive: bool = True
    stride: int = 1
    aligned: bool = False
    threads: int = 256
    items: int = 16

    @property
    def outputs(self) -> int:
        return self.count + self.exclusive

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch buffer to ask for. It need not be zeroed."""
        links = self._tiles + ceil_div(self._tiles, 32)
        return 8 * (1 + links * ceil_div(self.result.itemsize, 4))

    def launches(self, source: Argument, result: Argument, workspace_slot: int) -> list[Launch]:
        """`source` and `result` are pointers, which may be equal if their elements are alike."""
        widest = max(self.source.itemsize, self.result.itemsize, 4)
        pack = WIDEST_ACCESS // widest if self.aligned and self.stride == 1 else 1
        accumulator = dtypes.computed_ctype(self.result)
        expression = instantiate(
            "scan_vector",
            *("Sum", accumulator, self.exclusive, self.threads, self.items // pack, pack),
            *map(dtypes.stored_ctype, (self.source, self.result)),
        )
        workspace = pointer("u64", workspace_slot)
        arguments = [source, u64(self.stride), u64(self.count), result, u64(self.outputs)]
        kernel = Kernel(_SOURCE, expression)
        scan = Launch(kernel, self._tiles, self.threads, [*arguments, workspace])
        if self._tiles > 1:
            return [clear(workspace, self.workspace_bytes), scan]
        return [scan] * self._tiles

    @property
    def _tiles(self) -> int:
        return ceil_div(self.outputs, self.threads * self.items)


@dataclass(frozen=True, kw_only=True)
class _OffsetsProblem(Problem):
    counts: TensorInfo

    def scan(self, config: Config) -> PrefixSum:
        counts = self.counts
        stride = counts.strides[0] if counts.shape else 1
        return PrefixSum(
            counts.numel, counts.dtype, stride=stride, aligned=not counts.phase, **config
        )

    def features(self) -> Features:
        traits = {"packed": self.counts.strides == (1,) and not self.counts.phase}
        return Features("scan/1", [self.counts.dtype], traits, {"elements": self.counts.numel})


class _Chained(Variant[_OffsetsProblem]):
    name = "chained"
    source = _SOURCE
    space = {"threads": (128, 256, 512), "items": (8, 16)}

    def default(self, problem: _OffsetsProblem) -> Config:
        return {"threads": 256, "items": 16}

    def scratch(self, problem: _OffsetsProblem) -> list[int]:
        smallest_tile = {name: min(values) for name, values in self.space.items()}
        return [problem.scan(smallest_tile).workspace_bytes]

    def launches(self, problem: _OffsetsProblem, config: Config) -> list[Launch]:
        source, result = (pointer("void", each.slot) for each in (problem.counts, problem.output))
        return problem.scan(config).launches(source, result, problem.scratch_slot(0))


class Offsets(Op[_OffsetsProblem]):
    """Where each of several runs starts, given their lengths. Each user declares its own:

        _offsets = Offsets("repeat_interleave/offsets")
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
