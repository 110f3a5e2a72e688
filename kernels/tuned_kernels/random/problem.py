"""A call that draws each element of its result on its own, and the kernel's two variants."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tuned_kernels.elementwise.problem import Access, MapProblem, Sweep
from tuned_kernels.random.domains import Domain
from tuned_kernels.random.seeds import seed_argument
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.arguments import Argument, compound, padded_rank, u32
from tuned_kernels.runtime.layout import Dim, ceil_div
from tuned_kernels.runtime.operands import Operand
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant

THREADS = (64, 128, 256)
BUSY_THREADS = 8192


def rounds_for(
    problem: Problem, items: int, choices: Sequence[int], busy: int = BUSY_THREADS
) -> int:
    """The most items for each thread that still leave each multiprocessor `busy` threads."""
    share = items // (problem.multiprocessors * busy)
    return max((each for each in choices if each <= share), default=choices[0])


@dataclass(frozen=True, kw_only=True)
class SampleProblem(Problem):
    """`elementwise` is the call without its noise. `checks` are for tensors, by their slots."""

    elementwise: MapProblem
    key: Operand
    checks: Mapping[int, tuple[Domain, Argument]]

    @cached_property
    def dims(self) -> list[Dim]:
        """In the output's memory order. The last strides are those of a contiguous result."""
        shape, tensors = self.output.shape, self.elementwise.tensors
        strides = [layout.broadcast_strides(each, shape) for each in tensors]
        dims = layout.merge_dims(layout.make_dims(shape, *strides, layout.dense_strides(shape)))
        return dims or [Dim(1, (1,) * (len(tensors) + 1))]

    @property
    def by_elements(self) -> Sweep:
        return self.elementwise.by_elements

    @cached_property
    def by_packs(self) -> Sweep | None:
        """Packs, if each is aligned both in memory and among the places of the elements."""
        inner, *outer = self.dims
        rows = replace(self.elementwise, dims=[Dim(n, steps[:-1]) for n, steps in self.dims])
        sweep = rows.by_rows
        if sweep is None or not rows.rows_start_aligned or inner.strides[-1] != 1:
            return None
        if outer and inner.size % sweep.pack:
            return None
        accesses: list[Access] = ["stepped" if a == "shifted" else a for a in sweep.accesses]
        return sweep._replace(accesses=accesses)

    def features(self) -> Features:
        sweep = self.by_packs or self.by_elements
        traits: dict[str, str | int] = {"inputs": ",".join(sweep.accesses), "pack": sweep.pack}
        if self.elementwise.form:
            traits["form"] = self.elementwise.form
        dtypes = self.elementwise.features().dtypes
        return Features("sample/1", dtypes, traits, {"elements": self.output.numel})

    def operands(self, sweep: Sweep) -> list[Argument]:
        output, *inputs = self.elementwise.arguments(sweep._replace(dims=self.dims))
        for number, each in enumerate(self.elementwise.inputs):
            if check := self.checks.get(each.operand.slot):
                domain, fault = check
                ctype = instantiate("Checked", inputs[number], f"Domain::{domain.name}")
                inputs[number] = compound(ctype, inputs[number], fault)
        return [output, *inputs]


class _SampleVariant(Variant[SampleProblem]):
    source = Path(__file__).with_name("sample.cu")
    space = {"threads": THREADS, "rounds": (1, 2, 4, 8)}

    @abstractmethod
    def sweep(self, problem: SampleProblem) -> Sweep: ...

    def default(self, problem: SampleProblem) -> Config:
        packs = problem.output.numel // self.sweep(problem).pack
        return {"threads": 256, "rounds": rounds_for(problem, packs, (1, 2, 4))}

    def launches(self, problem: SampleProblem, config: Config) -> list[Launch]:
        sweep, indexer = self.sweep(problem), problem.elementwise.indexer
        width, *outer = (dim.size for dim in problem.dims)
        sizes = [ceil_div(width, sweep.pack), *outer]
        steps = [dim.strides[-1] for dim in problem.dims]
        steps += [0] * (padded_rank(len(steps)) - len(steps))
        packs, places = indexer.shape(sizes), compound("", *map(indexer.offset, steps))
        operands, sampler = problem.operands(sweep), problem.elementwise
        expression = instantiate("sample", sampler.formula, sweep.pack, packs, *operands)
        arguments = [seed_argument(problem.key), packs, places, indexer.offset(width)]
        arguments += [u32(config["rounds"]), *operands]
        blocks = ceil_div(math.prod(sizes), config["threads"] * config["rounds"])
        kernel = Kernel(self.source, expression, sampler.preamble)
        return [Launch(kernel, blocks, config["threads"], arguments)]


class Packed(_SampleVariant):
    name = "packed"

    def takes(self, problem: SampleProblem) -> bool:
        return problem.by_packs is not None

    def sweep(self, problem: SampleProblem) -> Sweep:
        assert problem.by_packs is not None
        return problem.by_packs


class Strided(_SampleVariant):
    name = "strided"

    def sweep(self, problem: SampleProblem) -> Sweep:
        return problem.by_elements
