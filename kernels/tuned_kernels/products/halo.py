"""The variant that convolves on Hopper's tensor cores. See `halo.cu`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tuned_kernels.products.filtering import Convolution, is_in_words
from tuned_kernels.products.instructions import wgmma
from tuned_kernels.products.raster import Raster
from tuned_kernels.products.variants import MMA, PADDED
from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, compound, pointer, u32
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import ceil_div, power_of_two, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_THREADS, _GATHERING_LANES, _REPACKING_THREADS = 512, 224, 256
_TAP_TABLES = (16, 64)
_MOST_STAGES = 8
_OTHER_SHARED_BYTES = 2 * _MOST_STAGES * 16 + 128  # The barriers, and room to align the stages.
_INDEXER = Indexer(32)


@dataclass(frozen=True)
class _Tiles:
    """A convolution cut into tiles of `rows` positions by `columns` filters, `words` deep."""

    problem: Convolution
    rows: int
    columns: int
    words: int

    @classmethod
    def of(cls, problem: Convolution, config: Config) -> _Tiles:
        return cls(problem, 128 * config["slabs"], config["columns"], config["words"])

    @cached_property
    def raster(self) -> Raster:
        return Raster.of(self.problem.x, self.problem.y, self.rows + 16)

    @property
    def positions(self) -> int:
        return self.problem.image.shape[0] * self.raster.rows * self.raster.pitch

    @cached_property
    def counts(self) -> list[int]:
        """Along the filters, the positions and the groups."""
        filters, groups = self.problem.group_filters, self.problem.groups
        return [ceil_div(filters, self.columns), ceil_div(self.positions, self.rows), groups]

    @property
    def chunks(self) -> int:
        depth = self.problem.weight.shape[1] * self.problem.weight.dtype.itemsize
        return ceil_div(depth, self.words * WIDEST_ACCESS)

    @property
    def packed_words(self) -> list[int]:
        """The dimensions of `words` in `repack_filters`."""
        across, _, groups = self.counts
        return [self.problem.taps, self.words, self.columns, self.chunks, across, groups]

    @property
    def plane_bytes(self) -> int:
        """Lanes that write one position's words in all planes then meet no bank twice."""
        return (round_up(self.rows + self.raster.reach, 8) + 8 // self.words) * WIDEST_ACCESS

    @property
    def stage_bytes(self) -> tuple[int, int]:
        """Those of a halo, and of one tap's slice of the filters."""
        return self.words * self.plane_bytes, self.words * self.columns * WIDEST_ACCESS

    @cached_property
    def stages(self) -> tuple[int, int]:
        """As many halos as leave room for four slices, and then as many slices as fit."""
        halo, slice = self.stage_bytes
        room = self.problem.card.shared_bytes - _OTHER_SHARED_BYTES
        halos = min(max((room - 4 * slice) // halo, 2), _MOST_STAGES)
        return halos, min((room - halos * halo) // slice, _MOST_STAGES)

    @property
    def cycles(self) -> float:
        """For ranking tiles. A slice waits for the tensor cores, for shared memory or for L2."""
        problem, rows, columns = self.problem, self.rows, self.columns
        gathered = sum(rows + band.reach for band in self.raster.bands) / problem.taps
        gathered *= 1 if is_in_words(problem.image, problem.groups) else 6
        word = max(rows * columns / 256, rows * (64 + columns) / 448, (columns + gathered) / 1.5)
        tile = self.chunks * problem.taps * (self.words * word + 40) + rows * columns / 16 + 500
        return ceil_div(math.prod(self.counts), problem.multiprocessors) * tile

    @property
    def microseconds(self) -> float:
        """For a race with other variants, in which latency counts too. It is fitted to an H200."""
        problem, rows, columns, bands = self.problem, self.rows, self.columns, self.raster.bands
        word = max(rows * columns / 256, rows * (64 + columns) / 448)
        multiplying = problem.taps * (0.92 * self.words * word + 137)
        positions = sum(rows + band.reach for band in bands)
        # A lane has up to 32 loads in flight, and each round of those waits for memory.
        run = WIDEST_ACCESS // problem.image.dtype.itemsize
        loads = self.words * (3 if is_in_words(problem.image, problem.groups) else run) / 32
        rounds = math.ceil(positions / len(bands) * max(loads, 1) / _GATHERING_LANES)
        gathering = 817 * len(bands) * rounds + 3.8 * positions * loads
        chunk = math.cbrt(multiplying**3 + gathering**3)
        cycles = self.chunks * chunk + 0.153 * rows * columns + 128
        turns = ceil_div(math.prod(self.counts), problem.multiprocessors)
        repacking = problem.weight.numel * problem.weight.dtype.itemsize / 1.05e6
        return 7.9 + repacking + turns * cycles / 1600


def microseconds_in_tiles(problem: Convolution) -> float:
    """Under the faster of `padded` and `mma`. The second's model omits scattered taps."""
    times = [1.25 * MMA.fastest(problem)[0]] if MMA.takes(problem) else []
    if PADDED.takes(problem) and PADDED.suits(problem):
        times.append(PADDED.microseconds(problem))
    return min(times, default=math.inf)


class WithHalo(Variant[Convolution]):
    """A tile is 128 × `slabs` positions by `columns` filters, and `words` × 16 bytes deep."""

    name = "halo"
    source = Path(__file__).with_name("halo.cu")
    space = {"slabs": (1, 2, 4), "columns": (32, 64, 96, 128, 192), "words": (2, 4, 8)}
    needs_ptx = True

    def supports(self, card: Card) -> bool:
        return card.has_wgmma and card.has_tma

    def takes(self, problem: Convolution) -> bool:
        """Padded positions and padded filters are counted in 32 bits too."""
        sweeps, depth = (problem.x, problem.y), problem.weight.shape[1]
        padded = [each.output + each.taps * each.dilation for each in sweeps]
        counts = (
            problem.image.shape[0] * math.prod(padded),
            *(size * each.stride for size, each in zip(padded, sweeps, strict=True)),
            problem.groups * problem.taps * (problem.group_filters + 256) * (depth + 64),
        )
        return (
            problem.suits_wgmma
            and problem.indexer.bits == 32
            and max(counts) < 2**30
            and problem.taps <= _TAP_TABLES[-1]
            and depth * problem.group_filters > 1
        )

    def suits(self, problem: Convolution) -> bool:
        """A step takes 32 bytes of channels, however few there are. Much reuse makes up for it."""
        if problem.weight.shape[1] * problem.weight.dtype.itemsize >= WIDEST_ACCESS:
            return self.microseconds(problem) < microseconds_in_tiles(problem)
        is_reused = problem.taps >= 9 * problem.x.stride * problem.y.stride
        return is_reused and problem.group_filters >= 64

    def allows(self, problem: Convolution, config: Config) -> bool:
        tiles, depth = _Tiles.of(problem, config), problem.weight.shape[1]
        words = ceil_div(depth * problem.weight.dtype.itemsize, WIDEST_ACCESS)
        return (
            config["slabs"] * tiles.columns <= 256
            and tiles.columns <= max(power_of_two(problem.group_filters), 32)
            and tiles.words <= max(power_of_two(words), 2)
            and tiles.stages[1] >= 3
        )

    def default(self, problem: Convolution) -> Config:
        return min(self.configs(problem), key=lambda config: _Tiles.of(problem, config).cycles)

    def microseconds(self, problem: Convolution) -> float:
        return _Tiles.of(problem, self.default(problem)).microseconds

    def scratch(self, problem: Convolution, config: Config) -> Sequence[int]:
        return [math.prod(_Tiles.of(problem, config).packed_words) * WIDEST_ACCESS]

    def launches(self, problem: Convolution, config: Config) -> list[Launch]:
        tiles, bias = _Tiles.of(problem, config), problem.extras.get("bias")
        image, result = problem.image, problem.result
        typed = [
            _raster_argument(tiles),
            *(
                _INDEXER.tensor(each, each.strides[::-1])
                if isinstance(each, TensorInfo)
                else ABSENT
                for each in (image, bias, result)
            ),
        ]
        packs = is_in_words(image, problem.groups), is_in_words(result, problem.groups)
        kernel = Kernel(
            self.source,
            instantiate("convolve_by_wgmma", "Mma", config["slabs"], tiles.words, *packs, *typed),
            wgmma((image.dtype, image.dtype), tiles.columns),
        )
        halos, slices = tiles.stages
        rooms = compound("Rooms", *map(u32, (halos, tiles.plane_bytes, slices)))
        packed = pointer("char", problem.scratch_slot(0))
        arguments = [*typed, packed, _INDEXER.shape(tiles.counts), rooms]
        shared_bytes = _OTHER_SHARED_BYTES + sum(
            count * size for count, size in zip(tiles.stages, tiles.stage_bytes, strict=True)
        )
        blocks = min(math.prod(tiles.counts), problem.multiprocessors)
        launch = Launch(kernel, blocks, _THREADS, arguments, shared_bytes, is_dependent=True)
        return [self._repacking(tiles), launch]

    def _repacking(self, tiles: _Tiles) -> Launch:
        problem, words = tiles.problem, tiles.packed_words
        by_filter, by_channel, by_y, by_x = problem.weight.strides
        weight = _INDEXER.tensor(problem.weight, (by_channel, by_filter))
        offsets = [[x * by_x + y * by_y] for band in tiles.raster.bands for x, y in band.shifts]
        arguments = [
            weight,
            pointer("char", problem.scratch_slot(0)),
            _INDEXER.shape(words),
            *map(u32, (problem.weight.shape[1], problem.group_filters)),
            compound("Array", *_table(offsets)),
        ]
        kernel = Kernel(self.source, instantiate("repack_filters", _table_size(offsets), weight))
        blocks = ceil_div(math.prod(words), _REPACKING_THREADS)
        return Launch(kernel, blocks, _REPACKING_THREADS, arguments)


def _raster_argument(tiles: _Tiles) -> Argument:
    problem, raster = tiles.problem, tiles.raster
    x, y = problem.x, problem.y
    taps = [
        [band.x, band.y, shift, 0 if shift else tiles.rows + band.reach]
        for band in raster.bands
        for shift in band.shifts.values()
    ]
    sizes = x.stride, y.stride, x.input, y.input, x.output, y.output, problem.image.shape[0]
    return compound(
        instantiate("Raster", _table_size(taps)),
        *map(_INDEXER.divisor, (raster.pitch, raster.rows)),
        *map(u32, (*sizes, problem.weight.shape[1], problem.group_filters, len(taps))),
        *_table(taps),
    )


def _table_size(rows: Sequence[object]) -> int:
    return next(size for size in _TAP_TABLES if size >= len(rows))


def _table(rows: Sequence[Sequence[int]]) -> list[Argument]:
    padded = [*rows, *[rows[0]] * (_table_size(rows) - len(rows))]
    return [_INDEXER.offset(number) for row in padded for number in row]
