"""How a convolution in small groups is shared among warps and blocks. See `bundles.cuh`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tuned_kernels.products.filtering import is_in_words
from tuned_kernels.products.phases import Walk
from tuned_kernels.runtime.arguments import Argument, Indexer, compound
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo

WARPS = 4
INDEXER = Indexer(32)


class Filtering(NamedTuple):
    """A convolution or its input's gradient. `walks` are for x and y."""

    source: TensorInfo
    result: TensorInfo
    walks: tuple[Walk, Walk]
    groups: int

    @property
    def depth(self) -> int:
        return self.source.shape[1] // self.groups

    @property
    def filters(self) -> int:
        return self.result.shape[1] // self.groups

    @property
    def taps(self) -> int:
        """The most that one phase has. A kernel is built for at least one."""
        return max(math.prod(max(map(len, each.phases)) for each in self.walks), 1)

    @property
    def phase_count(self) -> int:
        return math.prod(len(each.phases) for each in self.walks)


class _Reach(NamedTuple):
    """Along x or y, a result reads from `first` to `last`, at places that are `step` apart."""

    first: int
    last: int
    step: int

    @classmethod
    def of(cls, walk: Walk) -> _Reach:
        places = [place for phase in walk.phases for place in phase.values()] or [0]
        first = min(places)
        return cls(first, max(places), math.gcd(walk.stride, *(each - first for each in places)))


class Phase(NamedTuple):
    """`places` are the bytes in the patch to each tap, by its x and y in the filter."""

    x: int
    y: int
    places: dict[tuple[int, int], int]


@dataclass(frozen=True)
class Bundles:
    """A warp has `width` filters and reads channels by the `unit`. A tile has up to `pixels`."""

    filtering: Filtering
    width: int
    unit: int
    pixels: int

    @cached_property
    def _spans(self) -> list[range]:
        """The units that each warp reads, until that pattern repeats."""
        depth, filters = self.filtering.depth, self.filtering.filters
        total = min(self.filtering.result.shape[1], math.lcm(WARPS * self.width, 8 * filters))
        return [
            range(
                first // filters * depth // self.unit,
                ceil_div(ceil_div(min(first + self.width, total), filters) * depth, self.unit),
            )
            for first in range(0, total, self.width)
        ]

    @property
    def units(self) -> int:
        return max(map(len, self._spans))

    @cached_property
    def _patch_words(self) -> int:
        starts = [each.start for each in self._spans]
        units = self.units + max(start - starts[n - n % WARPS] for n, start in enumerate(starts))
        return units * self.unit * self.filtering.source.dtype.itemsize // WIDEST_ACCESS

    @property
    def _result_words(self) -> int:
        return WARPS * self.width * self.filtering.result.dtype.itemsize // WIDEST_ACCESS

    @cached_property
    def _lengths(self) -> list[int]:
        """Those of a phase in x, y and the images."""
        return [*(each.length() for each in self.filtering.walks), self.filtering.result.shape[0]]

    @cached_property
    def tile(self) -> list[int]:
        """A squarer one has the smaller patch, but a channels-first image is read by rows."""
        is_last = self.filtering.source.strides[1] == 1
        widest = 2 * math.isqrt(self.pixels) if is_last else 64
        room, sides = self.pixels, []
        most = min(max(widest, room // self._lengths[1]), room)
        for length in self._lengths:
            sides.append(ceil_div(length, ceil_div(length, most)))
            most = room = room // sides[-1]
        return sides

    @cached_property
    def _counts(self) -> list[int]:
        return list(map(ceil_div, self._lengths, self.tile))

    @cached_property
    def _reaches(self) -> list[_Reach]:
        return [*map(_Reach.of, self.filtering.walks), _Reach(0, 0, 1)]

    @property
    def _strides(self) -> list[int]:
        return [*(each.stride for each in self.filtering.walks), 1]

    @cached_property
    def _patch(self) -> list[int]:
        every = zip(self.tile, self._strides, self._reaches, strict=True)
        return [
            ((n - 1) * stride + last - first) // step + 1
            for n, stride, (first, last, step) in every
        ]

    @cached_property
    def _patch_strides(self) -> list[int]:
        return [_pitch(self._patch_words) * math.prod(self._patch[:dim]) for dim in range(3)]

    @property
    def results(self) -> int:
        """Those of a tile, in whole steps of the tensor cores."""
        return round_up(math.prod(self.tile), 16)

    @property
    def patch_bytes(self) -> int:
        return math.prod(self._patch) * _pitch(self._patch_words)

    @property
    def result_bytes(self) -> int:
        return self.results * _pitch(self._result_words)

    @property
    def tile_count(self) -> int:
        return math.prod(self._counts)

    @property
    def teams(self) -> list[int]:
        """The blocks that one tile needs: by phase, and along the filters."""
        across = ceil_div(self.filtering.result.shape[1], WARPS * self.width)
        return [self.filtering.phase_count, across]

    def blocks(self, most: int) -> list[int]:
        """The `teams`, and the fewest walkers that need no more turns than `most` blocks would."""
        turns = ceil_div(self.tile_count, max(most // math.prod(self.teams), 1))
        return [*self.teams, ceil_div(self.tile_count, turns)]

    @property
    def phases(self) -> list[Phase]:
        def along(dim: int) -> Iterable[tuple[int, dict[int, int]]]:
            (first, _, step), stride = self._reaches[dim], self._patch_strides[dim]
            for number, reads in enumerate(self.filtering.walks[dim].phases):
                yield number, {tap: (at - first) // step * stride for tap, at in reads.items()}

        return [
            Phase(x, y, {(i, j): across[i] + down[j] for j in down for i in across})
            for (y, down), (x, across) in itertools.product(along(1), along(0))
        ]

    @property
    def arguments(self) -> list[Argument]:
        """`Groups` and `Tiles`."""
        source, result, walks, _ = filtering = self.filtering
        firsts, _, steps = zip(*self._reaches, strict=True)
        spacings = [*(each.spacing for each in walks), 1]
        sizes = filtering.depth, result.shape[1]
        moves = zip(self._strides, steps, self._patch_strides, strict=True)
        patch = _window(
            source,
            self._patch,
            [firsts, self._advance(self._strides), steps],
            math.prod(self._patch),
            self._patch_words,
        )
        results = _window(
            result,
            self.tile,
            [(0, 0, 0), self._advance(spacings), spacings],
            self.results,
            self._result_words,
        )
        return [
            compound("Groups", INDEXER.divisor(filtering.filters), *numbers(sizes)),
            compound(
                "Tiles",
                shape_of_three(self._counts),
                patch,
                results,
                *numbers(stride // step * size for stride, step, size in moves),
            ),
        ]

    def _advance(self, strides: Sequence[int]) -> list[int]:
        return [side * stride for side, stride in zip(self.tile, strides, strict=True)]


def numbers(values: Iterable[int]) -> list[Argument]:
    return [INDEXER.offset(value) for value in values]


def shape_of_three(sizes: Sequence[int]) -> Argument:
    return compound("Shape<u32, 3>", INDEXER.offset(math.prod(sizes)), *map(INDEXER.divisor, sizes))


def reading(tensor: TensorInfo) -> str:
    if is_in_words(tensor):
        return "Reading::words"
    return "Reading::channels" if tensor.strides[1] == 1 else "Reading::pixels"


def _pitch(words: int) -> int:
    """An odd number of words, so that eight neighbouring lines meet no bank twice."""
    return (words | 1) * WIDEST_ACCESS


def _window(
    tensor: TensorInfo, box: Sequence[int], way: Sequence[Sequence[int]], lines: int, words: int
) -> Argument:
    """`way` has the origin, the advance and the steps."""
    images, channels, rows, columns = tensor.shape
    return compound(
        "Window",
        shape_of_three(box),
        *numbers(itertools.chain((columns, rows, images), *way)),
        *map(INDEXER.divisor, (lines, words)),
        *numbers((_pitch(words), channels)),
    )
