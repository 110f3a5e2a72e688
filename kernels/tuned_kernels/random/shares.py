"""`multinomial_counts`, a level of groups at a time. See `shares.cu`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from tuned_kernels.layout import full
from tuned_kernels.random import seeds
from tuned_kernels.random.categories import in_range
from tuned_kernels.random.domains import Domain, ValueOutOfRange, fault_for
from tuned_kernels.random.problem import THREADS
from tuned_kernels.random.template import device_of
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.arguments import Indexer, compound
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_size,
    require_tensor,
)
from tuned_kernels.runtime.parsing import detached, integers, number
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant

operation = Namespace("random").operation
_OP = "random.multinomial_counts"
_GROUP = 16
_A_COUNT = "a whole number from 0 to 2**53 - 1"


@dataclass(frozen=True, kw_only=True)
class _LevelProblem(Problem):
    """With the groups' `counts` and a `key`, it shares them out. Otherwise it adds up weights."""

    weights: TensorInfo
    counts: TensorInfo | None = None
    key: Operand | None = None

    @property
    def rows(self) -> Rows:
        return Rows.of([self.output, self.weights, *filter(None, [self.counts])], self.last)

    @property
    def last(self) -> list[int]:
        return [len(self.output.shape) - 1]

    def features(self) -> Features:
        sizes = {"rows": self.rows.count, "width": self.weights.shape[-1]}
        return Features("shares/1", [self.weights.dtype], {}, sizes)


class _ByGroups(Variant[_LevelProblem]):
    name = "groups"
    source = Path(__file__).with_name("shares.cu")
    space = {"threads": THREADS}

    def default(self, problem: _LevelProblem) -> Config:
        return {"threads": 128}

    def launches(self, problem: _LevelProblem, config: Config) -> list[Launch]:
        rows, width = problem.rows, problem.weights.shape[-1]
        # A row of expanded weights may be far longer than any of the tensors' spans.
        indexer, per_row = rows.indexer if width < 2**30 else Indexer(64), _groups(width)
        across = indexer.shape([dim.size for dim in rows.across])
        out, weights, *counts = (
            indexer.view("RowTensor", each, [rows.strides(each)[0], [each.strides[-1]]])
            for each in rows.tensors
        )
        groups = compound("", across, indexer.offset(width), indexer.offset(per_row))
        arguments = [groups, out, weights, Domain.not_negative.fault(_OP, "each element of probs")]
        if problem.key:
            arguments += [*counts, seeds.seed_argument(problem.key)]
            arguments.append(Domain.positive.fault(_OP, "the sum of each row of probs"))
            arguments.append(fault_for(f"{_OP}: total_count must be {_A_COUNT}, and one is {{}}"))
        name = "share_groups" if problem.key else "total_groups"
        kernel = Kernel(self.source, instantiate(name, across, out, weights, *counts))
        blocks = layout.ceil_div(rows.count * per_row, config["threads"])
        return [Launch(kernel, blocks, config["threads"], arguments)]


def _groups(width: int) -> int:
    return (width + _GROUP - 1) // _GROUP


class _Total(Op[_LevelProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _LevelProblem:
        weights = require_tensor(_OP, *operands)
        shape = *weights.shape[:-1], _groups(weights.shape[-1])
        output = to.describe(shape, layout.dense_strides(shape), torch.float64, weights.device)
        return _LevelProblem(output=output, weights=weights)


class _Share(Op[_LevelProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _LevelProblem:
        seed, (weights, counts) = operands[:2], (require_tensor(_OP, x) for x in operands[2:])
        shape = *counts.shape[:-1], weights.shape[-1]
        return _LevelProblem(
            output=to.describe(shape, layout.dense_strides(shape), torch.int64, weights.device),
            encoders=seeds.seed_encoders(seed),
            weights=weights,
            counts=counts,
            key=seed[0],
        )


_share = _Share(_OP, operands=(*seeds.OPERANDS, "probs", "total_count"), variants=(_ByGroups(),))
_total = _Total(f"{_OP}/totals", operands=("probs",), variants=(_ByGroups(),))


def _as_tensor(count: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(count, Tensor) and (count.ndim or count.device == device):
        if count.dtype not in dtypes.REALS or count.device != device:
            raise RuntimeError(
                f"{_OP}: total_count is {dtypes.name(count.dtype)} on {count.device}, and must "
                f"hold real numbers on {device}, where probs is"
            )
        return detached(count)
    value = number(_OP, "total_count", count)
    if isinstance(value, complex) or not 0 <= value < 2**53 or value % 1:
        raise ValueOutOfRange(f"{_OP}: total_count must be {_A_COUNT}, and is {value}")
    return full((), value, dtype=torch.int64, device=device)


def _batch(counts: Tensor, probs: Tensor, size: Sequence[int] | int | None) -> Sequence[int]:
    """The result's shape without its last dimension."""
    given = f"total_count has shape {list(counts.shape)}, and probs {list(probs.shape)}"
    try:
        shape = (*torch.broadcast_shapes(counts.shape, probs.shape[:-1]), probs.shape[-1])
    except RuntimeError:
        raise RuntimeError(f"{_OP}: {given}, whose rows it must broadcast with") from None
    if size is None:
        return shape[:-1]
    size = integers(_OP, "size", size)
    check_size(_OP, size)
    if not layout.broadcasts_to(shape, size) or size[-1] != shape[-1]:
        raise RuntimeError(f"{_OP}: {given}, which do not broadcast to size {list(size)}")
    return size[:-1]


@operation
def multinomial_counts(
    total_count: Tensor | int,
    probs: Tensor,
    *,
    size: Sequence[int] | int | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """How often each category comes up in `total_count` draws, as int64.

    The categories' weights lie along the last dimension of `probs`, and need not sum to 1.
    `total_count` broadcasts with its other dimensions. `size`, if given, includes the last.
    """
    device = device_of(_OP, probs, dtypes.FLOATS, "probs")
    if not probs.ndim or not probs.shape[-1]:
        raise RuntimeError(
            f"{_OP}: probs must have at least one category along its last dimension, and has "
            f"shape {list(probs.shape)}"
        )
    counts = _as_tensor(total_count, device)
    counts = counts.expand(_batch(counts, probs, size)).unsqueeze(-1)
    levels = [in_range(detached(probs))]
    while levels[-1].shape[-1] > _GROUP:
        levels.append(_total.run((levels[-1],)))
    for weights in reversed(levels):
        counts = _share.run((*seeds.next_seed(_OP, generator, device), weights, counts))
    return counts
