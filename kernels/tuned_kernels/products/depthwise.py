"""The direct variant for depthwise convolutions. See `depthwise.cu`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tuned_kernels.products.filtering import Convolution
from tuned_kernels.products.tiling import resident_threads
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, compound
from tuned_kernels.runtime.layout import ceil_div, dense_strides, same_layout
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import WARP, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_THREADS = 128
# A turn is unrolled, and keeps the filter, its lines and the open rows in registers.
_MOST_FILTER_BYTES, _MOST_SPAN, _MOST_REGISTERS = 512, 64, 240
_OTHER_REGISTERS = 32
_SCHEDULERS_PER_CORE = 4
_MOST_HEIGHT = 1024


@dataclass(frozen=True)
class _Strips:
    """The output cut into strips of `width`, and each of those into so many `parts`."""

    problem: Convolution
    width: int
    parts: int
    staged: bool = False

    @property
    def is_channels_last(self) -> bool:
        return self.problem.result.strides[1] == 1 and self.problem.result.shape[1] > 1

    @property
    def woven(self) -> int:
        """With a dilation, it is rows of results so far apart that read the same lines."""
        y = self.problem.y
        return y.dilation // math.gcd(y.stride, y.dilation) if y.taps > 1 else 1

    @property
    def line_stride(self) -> int:
        y = self.problem.y
        return y.stride * self.woven // self.line_distance

    @property
    def line_distance(self) -> int:
        y = self.problem.y
        return y.dilation if y.taps > 1 else y.stride

    @property
    def open_rows(self) -> int:
        return ceil_div(self.problem.y.taps, self.line_stride)

    @cached_property
    def height(self) -> int:
        return min(ceil_div(self.problem.y.output, self.woven * self.parts), _MOST_HEIGHT)

    @cached_property
    def threads(self) -> list[int]:
        (images, channels, rows, columns), woven = self.problem.result.shape, self.woven
        down = min(ceil_div(rows, woven * self.height) * woven, rows)
        plane = [ceil_div(columns, self.width), down]
        return [channels, *plane, images] if self.is_channels_last else [*plane, channels, images]

    @property
    def planes(self) -> int:
        """Those that a block stages."""
        return _THREADS // math.prod(self.threads[:2]) if self.staged else 0

    @property
    def shared_bytes(self) -> int:
        problem, x, y = self.problem, self.problem.x, self.problem.y
        planes = self.planes * (x.input * y.input + x.output * y.output)
        return (_THREADS * problem.taps + planes) * problem.weight.dtype.itemsize

    @property
    def can_be_staged(self) -> bool:
        """A block then has whole planes, in eights or sixteens, which keeps them aligned."""
        problem = self.problem
        planes = max(WIDEST_ACCESS // problem.image.dtype.itemsize, 8)
        return (
            not self.is_channels_last
            and problem.group_filters == 1
            and problem.indexer.bits == 32
            and all(map(_is_dense, (problem.image, problem.result)))
            and _THREADS % (planes * math.prod(self.threads[:2])) == 0
            and self.shared_bytes <= problem.card.shared_bytes // 3
        )

    @cached_property
    def packs(self) -> tuple[int, int]:
        """The elements in one load, and in one store."""
        problem = self.problem
        return _pack(problem.image, self.width * problem.x.stride), _pack(
            problem.result, self.width
        )

    @property
    def span(self) -> int:
        x = self.problem.x
        return (self.width - 1) * x.stride + (x.taps - 1) * x.dilation + 1

    @property
    def values(self) -> int:
        """Those that a thread reads in one turn."""
        line = min(self.span, self.width * self.problem.x.taps)
        return line * min(self.line_stride, self.problem.y.taps)

    @property
    def registers(self) -> int:
        kept = self.problem.taps + self.open_rows * self.width + 2 * self.values
        return kept * self.problem.ring.value.itemsize // 4 + _OTHER_REGISTERS

    @property
    def cycles(self) -> float:
        """Roughly. A scheduler needs a few warps to keep busy, and small accesses cost more."""
        problem, (load, store) = self.problem, self.packs
        accesses = self.values / load + self.width / store
        scatter = 1 if self.is_channels_last or self.staged else max(self.width / store, 1)
        turn = problem.taps * self.width + self.values + 3 * accesses * scatter + 30
        turns = min(self.height + self.open_rows - 1, max(problem.y.input, self.height))
        schedulers = _SCHEDULERS_PER_CORE * problem.multiprocessors
        warps = ceil_div(math.prod(self.threads), WARP * schedulers)
        rounds = ceil_div(warps * WARP * _SCHEDULERS_PER_CORE, resident_threads(self.registers))
        start = 12 * problem.taps + 100
        working = warps * (turns * turn + start)
        waiting = rounds * (turns + 2) * max(800, 1.5 * turn)
        return max(working, waiting) + min(working, waiting) / 8


class Depthwise(Variant[Convolution]):
    """A thread walks down one of the `parts` of a strip of `width`. Planes may be `staged`."""

    name = "depthwise"
    source = Path(__file__).with_name("depthwise.cu")
    space = {"width": (1, 2, 4, 7, 8), "parts": (1, 2, 4, 8, 16, 32), "staged": (False, True)}

    def takes(self, problem: Convolution) -> bool:
        is_small = problem.taps * problem.ring.value.itemsize <= _MOST_FILTER_BYTES
        is_short = _Strips(problem, 1, 1).span <= _MOST_SPAN
        return problem.weight.shape[1] == 1 and is_small and is_short

    def suits(self, problem: Convolution) -> bool:
        """Many filters on one channel, as in a first layer, have enough to share in tiles."""
        return problem.group_filters < 16

    def allows(self, problem: Convolution, config: Config) -> bool:
        strips = _Strips(problem, **config)
        fits = strips.span <= _MOST_SPAN and strips.registers <= _MOST_REGISTERS
        is_used = strips.width <= problem.x.output and strips.parts < 2 * problem.y.output
        return (
            is_used and (fits or strips.width == 1) and (not strips.staged or strips.can_be_staged)
        )

    def default(self, problem: Convolution) -> Config:
        return min(self.configs(problem), key=lambda config: _Strips(problem, **config).cycles)

    def launches(
        self, problem: Convolution, config: Config, *, is_flipped: bool = False
    ) -> list[Launch]:
        indexer, x, y, strips = problem.indexer, problem.x, problem.y, _Strips(problem, **config)
        given = problem.image, problem.weight, problem.extras.get("bias"), problem.result
        tensors = [
            indexer.tensor(each, each.strides[::-1]) if isinstance(each, TensorInfo) else ABSENT
            for each in given
        ]
        load, store = strips.packs
        expression = instantiate(
            "convolve_depthwise",
            dtypes.stored_ctype(problem.ring.value),
            strips.is_channels_last,
            strips.planes,
            *map(_known_step, (problem.image, problem.result)),
            store,
            min(resident_threads(strips.registers) // _THREADS, 4),
            is_flipped,
            instantiate(
                "Across", x.taps, x.stride, x.dilation, strips.width, load, -x.padding % load
            ),
            instantiate("Down", y.taps, strips.line_stride),
            *tensors,
            f"u{indexer.bits}",
        )
        extents = (
            compound("Extent", *map(indexer.offset, (each.input, each.output, each.padding)))
            for each in (x, y)
        )
        walk = map(indexer.offset, (strips.height, y.stride, strips.line_distance))
        arguments = [
            *tensors,
            indexer.shape(strips.threads),
            *extents,
            compound("Strips", indexer.divisor(strips.woven), *walk),
            indexer.divisor(problem.group_filters),
        ]
        blocks = ceil_div(math.prod(strips.threads), _THREADS)
        kernel = problem.kernel(self.source, expression)
        return [Launch(kernel, blocks, _THREADS, arguments, strips.shared_bytes)]


def _is_dense(tensor: TensorInfo) -> bool:
    return not tensor.phase and same_layout(
        tensor.shape, tensor.strides, dense_strides(tensor.shape)
    )


def _pack(tensor: TensorInfo, distance: int) -> int:
    """The most neighbours along x in an aligned access, for strips that are `distance` apart."""
    itemsize, (*others, (size, step)) = (
        tensor.dtype.itemsize,
        zip(tensor.shape, tensor.strides, strict=True),
    )
    starts = distance, size, tensor.phase // itemsize, *(each for n, each in others if n > 1)
    return math.gcd(WIDEST_ACCESS // itemsize, *starts) if step == 1 else 1


def _known_step(tensor: TensorInfo) -> int:
    """That of a dense tensor in either format. A layer keeps its number of channels."""
    step = tensor.strides[3]
    return step if step in (1, tensor.shape[1]) and step < 2**16 else 0
