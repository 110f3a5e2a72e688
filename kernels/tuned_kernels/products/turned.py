"""The gradient of a convolution's input, as a convolution for each phase with turned filters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuned_kernels.layout.formats import format_strides
from tuned_kernels.products.convolutions import OWN_VARIANTS
from tuned_kernels.products.depthwise import Depthwise
from tuned_kernels.products.filtering import Convolution, Sweep, as_product
from tuned_kernels.products.gradient_problems import ImageGradient
from tuned_kernels.products.hopper_variant import ByWgmma
from tuned_kernels.products.phases import Walk
from tuned_kernels.products.template import arithmetic
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Indexer, compound, pointer, u32
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.tensor_maps import LINE_BYTES
from tuned_kernels.runtime.variant import Config, Variant

_SIDE, _THREADS = 32, 256  # As in `turned.cu`.
_MOST_PHASES = 256
_FEW_FILTERS = 8
_DEPTHWISE, _INDEXER = Depthwise(), Indexer(32)


@dataclass(frozen=True, kw_only=True)
class _Phase(Convolution):
    def scratch_slot(self, number: int) -> int:
        """The first buffer has the turned filters."""
        return super().scratch_slot(number + 1)


def _convolution(problem: ImageGradient, weight: TensorInfo, phase: Sequence[int]) -> _Phase:
    """That of one phase in x and y, which has terms, with `weight` for its filters."""
    sweeps, skipped = zip(*map(_sweep, problem.walks, phase), strict=True)
    (x, y), (across, down), out = sweeps, problem.walks, problem.output
    image = _part(problem.grad, skipped, (x.input, y.input), (1, 1))
    result = _part(out, phase, (x.output, y.output), (across.spacing, down.spacing))
    axes, border = as_product(image, weight, result, None, sweeps)
    return _Phase(
        output=result,
        axes=axes,
        operands=(weight, image),
        border=border,
        image=image,
        weight=weight,
        result=result,
        x=x,
        y=y,
        groups=problem.groups,
        **arithmetic(out.dtype, "tf32" if problem.allows_tf32 else "ieee"),
    )


def _sweep(walk: Walk, phase: int) -> tuple[Sweep, int]:
    """With the elements at the start of the source that no tap reads."""
    first, *others = sorted(walk.phases[phase].values())
    skipped, dilation = max(first, 0), others[0] - first if others else 1
    sizes = walk.source - skipped, walk.length(phase), 1 + len(others)
    return Sweep(*sizes, 1, dilation, skipped - first), skipped


def _part(
    images: TensorInfo, first: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
) -> TensorInfo:
    """Some of the pixels. The arguments are for x and y."""
    *others, down, across = images.strides
    return replace(
        images.moved(first[0] * across + first[1] * down),
        shape=(*images.shape[:2], sizes[1], sizes[0]),
        strides=(*others, down * steps[1], across * steps[0]),
    )


def _with_terms(walk: Walk) -> list[int]:
    every = enumerate(walk.phases)
    return [n for n, reads in every if min(reads.values(), default=walk.source) < walk.source]


def _has_terms(problem: ImageGradient) -> bool:
    return bool(problem.weight.numel and problem.grad.numel)


class Flipped(Variant[ImageGradient]):
    """A depthwise convolution at a stride of 1, whose kernel reads each filter backwards."""

    name, source, space = Depthwise.name, Depthwise.source, Depthwise.space

    def takes(self, problem: ImageGradient) -> bool:
        is_plain = problem.x.stride == problem.y.stride == 1
        if not (is_plain and problem.weight.shape[:2] == (problem.groups, 1)):
            return False
        is_whole = _has_terms(problem) and all(map(_with_terms, problem.walks))
        return is_whole and _DEPTHWISE.takes(self._flipped(problem))

    def allows(self, problem: ImageGradient, config: Config) -> bool:
        return _DEPTHWISE.allows(self._flipped(problem), config)

    def configs(self, problem: ImageGradient) -> list[Config]:
        return _DEPTHWISE.configs(self._flipped(problem))

    def default(self, problem: ImageGradient) -> Config:
        return _DEPTHWISE.default(self._flipped(problem))

    def launches(self, problem: ImageGradient, config: Config) -> list[Launch]:
        return _DEPTHWISE.launches(self._flipped(problem), config, is_flipped=True)

    @staticmethod
    def _flipped(problem: ImageGradient) -> Convolution:
        return _convolution(problem, problem.weight, (0, 0))


class Turned(Variant[ImageGradient]):
    """Each phase runs on the variant that is the default for its convolution."""

    name = "turned"
    source = Path(__file__).with_name("turned.cu")
    other_sources = tuple(dict.fromkeys(x for each in OWN_VARIANTS for x in each.sources))
    space = {}

    def takes(self, problem: ImageGradient) -> bool:
        is_few = problem.x.stride * problem.y.stride <= _MOST_PHASES
        is_small = problem.indexer.bits == 32 and _Filters(problem).elements < 2**31
        return is_few and is_small and _has_terms(problem)

    def suits(self, problem: ImageGradient) -> bool:
        """With a stride, a few filters are not worth several launches."""
        return problem.group_filters > _FEW_FILTERS or problem.x.stride == problem.y.stride == 1

    def default(self, problem: ImageGradient) -> Config:
        return {}

    def scratch(self, problem: ImageGradient, config: Config) -> Sequence[int]:
        """The phases run one after another, and share their buffers."""
        filters = _Filters(problem)
        every = (each.scratch(phase, each.default(phase)) for phase, each in self._steps(problem))
        shared = map(max, itertools.zip_longest(*every, fillvalue=0))
        return [filters.elements * problem.weight.dtype.itemsize, *shared]

    def launches(self, problem: ImageGradient, config: Config) -> list[Launch]:
        filters, steps, launches = _Filters(problem), self._steps(problem), []
        if len(steps) < math.prod(len(each.phases) for each in problem.walks):
            launches.append(self._clearing(problem.output))
        launches.append(filters.turning(self.source))
        for phase, variant in steps:
            first, *others = variant.launches(phase, variant.default(phase))
            is_dependent = isinstance(variant, ByWgmma)
            launches += [first._replace(is_dependent=is_dependent), *others]
        return launches

    @staticmethod
    def _steps(problem: ImageGradient) -> list[tuple[Convolution, Variant[Any]]]:
        def variant_for(phase: Convolution) -> Variant[Any]:
            usable = (x for x in OWN_VARIANTS if x.runs_on(phase.backend) and x.takes(phase))
            return next(each for each in usable if each.suits(phase))

        filters, every = _Filters(problem), itertools.product(*map(_with_terms, problem.walks))
        phases = (_convolution(problem, filters.of(each), each) for each in every)
        return [(each, variant_for(each)) for each in phases]

    def _clearing(self, out: TensorInfo) -> Launch:
        """For the phases that have no terms. The result is dense."""
        size = math.gcd(out.span_bytes, WIDEST_ACCESS)
        kernel, count = (
            Kernel(self.source, instantiate("clear_words", size)),
            out.span_bytes // size,
        )
        arguments = [pointer(f"Word<{size}>", out.slot), Indexer(64).offset(count)]
        return Launch(kernel, ceil_div(count, _THREADS), _THREADS, arguments)


@dataclass(frozen=True)
class _Filters:
    """The phases' filters, as `turn_filters` leaves them."""

    problem: ImageGradient

    @property
    def _periods(self) -> list[int]:
        """Taps so far apart serve one phase."""
        sweeps = self.problem.x, self.problem.y
        return [min(x.stride // math.gcd(x.stride, x.dilation), x.taps) for x in sweeps]

    @property
    def _phase_step(self) -> int:
        filters, depth, down, across = self.problem.weight.shape
        taps = math.prod(map(ceil_div, (across, down), self._periods))
        return round_up(filters * depth * taps, LINE_BYTES)

    @property
    def elements(self) -> int:
        return math.prod(self._periods) * self._phase_step

    @property
    def _is_last(self) -> bool:
        """They lie as the gradient does, so that both are read in the same order."""
        return self.problem.grad.strides[1] == 1

    def of(self, phase: Sequence[int]) -> TensorInfo:
        problem, weight = self.problem, self.problem.weight
        across, down = (walk.phases[n] for walk, n in zip(problem.walks, phase, strict=True))
        shape = problem.output.shape[1], problem.group_filters, len(down), len(across)
        strides, slot = format_strides(shape, channels_last=self._is_last), problem.scratch_slot(0)
        first = TensorInfo(weight.name, slot, weight.dtype, weight.device, shape, tuple(strides))
        return first.moved((min(down) * self._periods[0] + min(across)) * self._phase_step)

    def turning(self, source: Path) -> Launch:
        problem, weight = self.problem, self.problem.weight
        (_, depth, down, across), filters = weight.shape, problem.group_filters
        tiles = [ceil_div(filters, _SIDE), ceil_div(depth, _SIDE), across, down, problem.groups]
        given = _INDEXER.tensor(weight, weight.strides[::-1])
        taps = zip((across, down), self._periods, strict=True)
        arguments = [
            given,
            pointer(dtypes.stored_ctype(weight.dtype), problem.scratch_slot(0)),
            _INDEXER.shape(tiles),
            *(compound("Taps", *map(u32, each)) for each in taps),
            *map(u32, (depth, filters, self._phase_step)),
        ]
        kernel = Kernel(source, instantiate("turn_filters", self._is_last, given))
        return Launch(kernel, math.prod(tiles), _THREADS, arguments)
