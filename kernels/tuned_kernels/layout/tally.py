"""The reduction that finds the size of a result from a tensor's values. See `tally.cu`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from tuned_kernels.runtime import layout
from tuned_kernels.runtime.arguments import Indexer, pointer
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant

_MOST_BLOCKS, _LEAST_PER_THREAD = 1024, 16


@dataclass(frozen=True, kw_only=True)
class _TallyProblem(Problem):
    source: TensorInfo
    reduction: str

    def features(self) -> Features:
        return Features("tally/1", [self.source.dtype], {}, {"elements": self.source.numel})


class _Strided(Variant[_TallyProblem]):
    name = "strided"
    source = Path(__file__).with_name("tally.cu")
    space = {"threads": (256,)}

    def default(self, problem: _TallyProblem) -> Config:
        return {"threads": 256}

    def scratch(self, problem: _TallyProblem, config: Config) -> Sequence[int]:
        return [8 * _MOST_BLOCKS]

    def launches(self, problem: _TallyProblem, config: Config) -> list[Launch]:
        threads, source, output = config["threads"], problem.source, problem.output

        def launch(tensor: TensorInfo, blocks: int, slot: int) -> Launch:
            indexer = Indexer(32 if max(tensor.span, tensor.numel) < 2**31 else 64)
            dims = layout.merge_dims(layout.make_dims(tensor.shape, tensor.strides))
            shape = indexer.shape([dim.size for dim in dims])
            view = indexer.tensor(tensor, [dim.strides[0] for dim in dims])
            expression = instantiate("tally", problem.reduction, threads, shape, view)
            arguments = [shape, view, pointer("i64", slot)]
            return Launch(Kernel(self.source, expression), blocks, threads, arguments)

        blocks = min(layout.ceil_div(source.numel, threads * _LEAST_PER_THREAD), _MOST_BLOCKS)
        if blocks == 1:
            return [launch(source, 1, output.slot)]
        shares = replace(output, slot=problem.scratch_slot(0), shape=(blocks,), strides=(1,))
        return [launch(source, blocks, shares.slot), launch(shares, 1, output.slot)]


class Tally(Op[_TallyProblem]):
    """Gives a 0-d int64 tensor. The caller has checked that the operand holds some integers."""

    def __init__(
        self, name: str, operand: str, reduction: Literal["Largest", "TotalLength"]
    ) -> None:
        super().__init__(name, operands=(operand,), variants=(_Strided(),))
        self._reduction = reduction

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _TallyProblem:
        source = require_tensor(self.name, *operands)
        output = to.describe((), (), torch.int64, source.device)
        return _TallyProblem(output=output, source=source, reduction=self._reduction)
