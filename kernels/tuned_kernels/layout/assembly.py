"""The template of ops that fill each position of their result by a rule. See `assemble.cu`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch

from tuned_kernels.layout.rules import Rule
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.arguments import Indexer
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import WIDEST_ACCESS, Destination, TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant


def indexer_for(*tensors: TensorInfo) -> Indexer:
    """A coordinate may lie a whole size beyond either end, and its sign must still show."""
    return Indexer(32 if max(max(each.span, each.numel) for each in tensors) < 2**30 else 64)


@dataclass(frozen=True)
class Region:
    """A view of the output, from its element `origin`, and the rule that fills it: one launch.

    If the rule only reads one tensor across its rows, that tensor is `transposed`.
    """

    shape: Sequence[int]
    strides: Sequence[int]
    rule: Rule
    origin: int = 0
    transposed: TensorInfo | None = None

    @classmethod
    def whole(cls, output: TensorInfo, rule: Rule) -> Region:
        return cls(output.shape, output.strides, rule)

    @cached_property
    def columns(self) -> dict[tuple[int, ...], int]:
        """Where the merged weights of each of the rule's forms are, among a `Dim`'s strides."""
        distinct = dict.fromkeys(form.weights for form in self.rule.forms())
        return {weights: column for column, weights in enumerate(distinct, start=1)}

    @cached_property
    def dims(self) -> list[layout.Dim]:
        dims = layout.merge_dims(layout.make_dims(self.shape, self.strides, *self.columns))
        return dims or [layout.Dim(1, (1, *[0] * len(self.columns)))]


@dataclass(frozen=True, kw_only=True)
class AssemblyProblem(Problem):
    """`regions` are written in order. `sources` are the tensors that their rules read.

    `preamble` defines any rule that `assemble.cu` does not.
    """

    regions: Sequence[Region]
    sources: Sequence[TensorInfo] = ()
    preamble: str = ""

    @cached_property
    def indexer(self) -> Indexer:
        return indexer_for(self.output, *self.sources)

    def pack(self, region: Region) -> int:
        """The number of elements in a store: 16 bytes of them if each such run is aligned."""
        itemsize = self.output.dtype.itemsize
        dims = layout.merge_dims(layout.make_dims(region.shape, region.strides))
        row, *outer = dims or [layout.Dim(1, (1,))]
        steps = [self.output.phase // itemsize + region.origin]
        steps += [row.size, *(dim.strides[0] for dim in outer)] if outer else []
        pack = WIDEST_ACCESS // itemsize
        return pack if row.strides[0] == 1 and not any(step % pack for step in steps) else 1

    def features(self) -> Features:
        region = max(self.regions, key=lambda each: math.prod(each.shape))
        return Features(
            "assemble/1",
            [self.output.dtype],
            {"rule": region.rule.template, "pack": self.pack(region)},
            {"elements": self.output.numel, "width": region.dims[0].size},
        )


class Assembled(Variant[AssemblyProblem]):
    name = "assembled"
    source = Path(__file__).with_name("assemble.cu")
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4)}

    def default(self, problem: AssemblyProblem) -> Config:
        """A plain copy has one for all sizes, so that a tensor which grows needs no new kernel.

        In a large call, a thread takes two packs if it gathers elements or reads little.
        """
        if problem.is_empty or any(problem.pack(each) == 1 for each in problem.regions):
            return {"threads": 256, "unroll": 4}
        steps = (step for each in problem.regions for step in each.dims[0].strides)
        reads_little = 2 * sum(each.numel for each in problem.sources) < problem.output.numel
        is_large = problem.output.span_bytes > problem.card.wave_threads * WIDEST_ACCESS
        if is_large and (reads_little or any(abs(step) > 1 for step in steps)):
            return {"threads": 256, "unroll": 2}
        return {"threads": 128, "unroll": 1}

    def launches(self, problem: AssemblyProblem, config: Config) -> list[Launch]:
        return [self._launch(problem, region, config) for region in problem.regions]

    def _launch(self, problem: AssemblyProblem, region: Region, config: Config) -> Launch:
        indexer, output, dims = problem.indexer, problem.output, region.dims
        shape = indexer.shape([dim.size for dim in dims])
        element = None if output.is_lazy else f"Word<{output.dtype.itemsize}>"
        out = indexer.tensor(output, [dim.strides[0] for dim in dims], element)
        rule = region.rule.argument(
            indexer, lambda form: [dim.strides[region.columns[form.weights]] for dim in dims]
        )
        pack, threads, unroll = problem.pack(region), config["threads"], config["unroll"]
        expression = instantiate("assemble", pack, threads, unroll, shape, out, rule)
        blocks = layout.ceil_div(math.prod(region.shape), pack * threads * unroll)
        arguments = [shape, indexer.offset(region.origin), out, rule]
        return Launch(Kernel(self.source, expression, problem.preamble), blocks, threads, arguments)


class Assembly(Op[AssemblyProblem]):
    """An op on this kernel template. Its `prepare` validates a call and gives the rules."""

    variant: ClassVar[type[Assembled]] = Assembled

    def __init__(self, name: str, *, operands: Sequence[str], options: Sequence[str] = ()) -> None:
        super().__init__(name, operands=operands, options=options, variants=(self.variant(),))


def result(
    to: Destination,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> TensorInfo:
    """The tensor to write: contiguous unless `strides` are given. An `out` must have its dtype."""
    to.require_dtype(dtype)
    return to.describe(shape, strides or layout.dense_strides(shape), dtype, device)


def by_rule(output: TensorInfo, rule: Rule, *sources: TensorInfo) -> AssemblyProblem:
    """The problem of filling all of `output` by one rule."""
    return AssemblyProblem(output=output, regions=[Region.whole(output, rule)], sources=sources)
