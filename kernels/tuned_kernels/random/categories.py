"""`multinomial`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.random import seeds
from tuned_kernels.random.domains import Domain, fault_for
from tuned_kernels.random.problem import THREADS
from tuned_kernels.random.template import OWN_STREAM, Sample, Sampler, device_of
from tuned_kernels.reduce import amax
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, pointer, u64
from tuned_kernels.runtime.dtypes import FLOATS
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, TensorInfo, require_tensor
from tuned_kernels.runtime.parsing import detached, flag, integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.tiling import ROW_TILES_SOURCES, RowTiles, Terms
from tuned_kernels.sorting import topk

_OP = "multinomial"
_LARGEST_LEAF = 32
_WIDE = Indexer(64)


@dataclass(frozen=True, kw_only=True)
class _DrawsProblem(Problem):
    """Its leaves and their scan follow from the sizes alone, as the values depend on them."""

    key: Operand
    weights: TensorInfo

    @property
    def rows(self) -> int:
        return math.prod(self.weights.shape[:-1])

    @property
    def width(self) -> int:
        return self.weights.shape[-1]

    @property
    def samples(self) -> int:
        return self.output.shape[-1]

    @property
    def leaves(self) -> int:
        """Large leaves shorten the scan, and small ones each draw. Pairs keep the rows aligned."""
        size = min(max(math.isqrt(self.width // self.samples) // 2, 1), _LARGEST_LEAF)
        return 2 * ceil_div(self.width, 2 * size)

    @property
    def scan(self) -> RowTiles:
        terms = Terms("Sum", torch.float64, torch.float64, exclusive=False)
        return RowTiles(terms, self.rows, self.leaves // 2, threads=256, rounds=7, chained=True)

    def features(self) -> Features:
        sizes = {"rows": self.rows, "width": self.width, "samples": self.samples}
        traits = {"dense": self.weights.strides[-1] == 1}
        return Features("multinomial/1", [self.weights.dtype], traits, sizes)


class _ByLeaves(Variant[_DrawsProblem]):
    name = "leaves"
    source, other_sources = Path(__file__).with_name("multinomial.cu"), ROW_TILES_SOURCES
    space = {"threads": THREADS}

    def default(self, problem: _DrawsProblem) -> Config:
        return {"threads": 128}

    def scratch(self, problem: _DrawsProblem, config: Config) -> list[int]:
        return [8 * problem.rows * problem.leaves, problem.scan.tiling.workspace_bytes]

    def launches(self, problem: _DrawsProblem, config: Config) -> list[Launch]:
        rows, leaves, threads = problem.rows, problem.leaves, config["threads"]
        weights, totals = _matrix(problem.weights), pointer("double", problem.scratch_slot(0))

        def launch(name: str, per_row: int, *arguments: Argument) -> Launch:
            kernel = Kernel(self.source, instantiate(name, weights))
            return Launch(kernel, ceil_div(rows * per_row, threads), threads, arguments)

        in_place = compound("RowTensor<double, u64, 1, 1>", totals, u64(leaves), u64(1))
        scanned = [_WIDE.shape([rows]), in_place, in_place]
        return [
            launch(
                *("total_leaves", leaves, _WIDE.shape([leaves, rows]), u64(problem.width)),
                *(totals, weights, Domain.not_negative.fault(_OP, "each element of input")),
            ),
            *problem.scan.launches(scanned, [u64(leaves)] * 2, problem.scratch_slot(1)),
            launch(
                *("pick_categories", problem.samples, seeds.seed_argument(problem.key)),
                *(_WIDE.shape([problem.samples, rows]), u64(problem.width), u64(leaves)),
                *(_matrix(problem.output), weights, totals),
                Domain.positive.fault(_OP, "the sum of each row of input"),
            ),
        ]


def _matrix(tensor: TensorInfo) -> Argument:
    return _WIDE.tensor(tensor, [*reversed(tensor.strides), 0][:2])


class _Draws(Op[_DrawsProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _DrawsProblem:
        *seed, input = operands
        weights = require_tensor(_OP, input)
        shape = (*weights.shape[:-1], options[0])
        to.require_dtype(torch.int64)
        output = to.describe(shape, dense_strides(shape), torch.int64, weights.device)
        return _DrawsProblem(
            output=output, encoders=seeds.seed_encoders(seed), key=seed[0], weights=weights
        )


class _Winners(Sample):
    def fault(self, parameter: str, domain: Domain) -> Argument:
        return fault_for(f"{_OP}: each row of input must have a positive weight, and one has none")


_draws = _Draws(
    _OP, operands=(*seeds.OPERANDS, "input"), options=("num_samples",), variants=(_ByLeaves(),)
)
# Without replacement, the categories race. Each takes an exponential time at the rate of its
# weight, and they are drawn as they finish. Logarithms keep every weight's time in range.
_scores = Sample(
    f"{_OP}/scores",
    Sampler("bits(stream)", "Math<>::log(input) - Math<>::log(exponential(noise))"),
    {"input": Domain.not_negative},
)
# It copies the indices, and refuses a row whose best score is -inf.
_winners = _Winners(
    f"{_OP}/winners",
    Sampler(OWN_STREAM, "i64(indices)"),
    {"indices": int, "best": Domain.finite},
    dtypes=(torch.int64,),
)


class _Rescaled(Elementwise):
    """Each row times a power of two. A negative weight stays as it is, to be reported."""

    is_elementwise = False

    def __init__(self) -> None:
        factor = "largest > 0x1p900 ? 0x1p-100 : largest < 0x1p-900 ? 0x1p200 : 1"
        super().__init__(
            f"{_OP}/rescaled",
            f"input * (input < 0 ? 1 : {factor})",
            operands=dict.fromkeys(("input", "largest"), Role.TENSOR),
            dtypes=(torch.float64,),
        )
        del self.variants["tiled"]  # A new result lies as its input does.


_rescaled = _Rescaled()


def in_range(weights: Tensor) -> Tensor:
    """Sums are kept in doubles, so a sum of doubles may overflow, or be subnormal and coarse."""
    if weights.dtype is not torch.float64:
        return weights
    return _rescaled.run((weights, amax(weights, -1, keepdim=True)))


@operation
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Indices drawn from each row of `input` in proportion to its weights, as `torch.multinomial`.

    A row may have any length. Bad weights are reported as a bad index is, without a wait.
    """
    device, count = device_of(_OP, input, FLOATS), integer(_OP, "num_samples", num_samples)
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise RuntimeError(
            f"{_OP}: input must be a vector or a matrix with at least one category, and has shape "
            f"{list(input.shape)}"
        )
    if count < 1:
        raise RuntimeError(f"{_OP}: num_samples must be positive, and is {count}")
    seed, weights = seeds.next_seed(_OP, generator, device), detached(input)
    if flag(_OP, "replacement", replacement) or count == 1:
        return _draws.run((*seed, in_range(weights)), (count,), out)
    if count > input.shape[-1]:
        raise RuntimeError(
            f"{_OP}: num_samples is {count}, and without replacement must not exceed the "
            f"{input.shape[-1]} categories of input"
        )
    real = torch.promote_types(input.dtype, torch.float32)
    scores, indices = topk(_scores.run((*seed, weights), (None, real, device)), count)
    return _winners.run((*seed, indices, scores[..., :1]), (None, torch.int64, device), out)
