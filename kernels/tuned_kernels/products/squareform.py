"""`squareform`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tuned_kernels.runtime.arguments import Indexer
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant


@dataclass(frozen=True, kw_only=True)
class _Reshaping(Problem):
    matrix: TensorInfo
    vector: TensorInfo

    def features(self) -> Features:
        traits, sizes = {"expands": self.output is self.matrix}, {"side": self.matrix.shape[0]}
        return Features("squareform/1", [self.output.dtype], traits, sizes)


class _Strided(Variant[_Reshaping]):
    name = "strided"
    source = Path(__file__).with_name("squareform.cu")
    space = {"threads": (128, 256)}

    def default(self, problem: _Reshaping) -> Config:
        return {"threads": 256}

    def launches(self, problem: _Reshaping, config: Config) -> list[Launch]:
        matrix, vector, threads = problem.matrix, problem.vector, config["threads"]
        indexer = Indexer.for_tensors(matrix, vector) if matrix.numel < 2**31 else Indexer(64)
        tensors = [indexer.tensor(each, each.strides[::-1]) for each in (matrix, vector)]
        expression = instantiate(
            "reshape_distances", problem.output is matrix, *tensors, f"u{indexer.bits}"
        )
        arguments = [*tensors, indexer.shape(matrix.shape)]
        return [
            Launch(
                Kernel(self.source, expression), ceil_div(matrix.numel, threads), threads, arguments
            )
        ]


class _Squareform(Op[_Reshaping]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _Reshaping:
        input = require_tensor(self.name, *operands)
        expands = len(input.shape) == 1
        side = math.isqrt(2 * input.numel) + 1 if expands else max(input.shape, default=0)
        shapes = (math.comb(side, 2),), (side, side)
        if input.shape not in shapes:
            raise ValueError(
                f"squareform: input has shape {list(input.shape)}, and must be a square matrix or "
                "a vector of n(n - 1)/2 elements"
            )
        shape = shapes[expands]
        output = to.describe(shape, dense_strides(shape), input.dtype, input.device)
        matrix, vector = (output, input) if expands else (input, output)
        return _Reshaping(output=output, matrix=matrix, vector=vector)


_squareform = _Squareform("squareform", operands=("input",), variants=(_Strided(),))


@operation
def squareform(input: Tensor) -> Tensor:
    """Turns `pdist`'s vector into a matrix, or back, as SciPy's does with `checks=False`."""
    return _squareform.run((input,))
