"""The variants of a scan: lanes along rows or across them, and blocks that walk or are chained."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tuned_kernels.runtime.arguments import Argument, u32
from tuned_kernels.runtime.costs import Priced, Prices, Steps, Work
from tuned_kernels.runtime.dtypes import FLOAT8
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem
from tuned_kernels.scan.clear import CLEAR
from tuned_kernels.scan.tiling import COLUMNS_SOURCE, ROWS_SOURCE, RowTiles, Terms, Tiling

# A row of fewer elements is quicker for one thread than for shuffles.
_SHORTEST_SHUFFLED = 8
# Rows of so many packs are few, and gain by asking L2 for later tiles.
_SHORTEST_PREFETCHED = 1 << 18
# In packs. Rounding errors grow along a walk, so a few longer rows are chained whatever it costs.
_LONGEST_WALK = 1 << 14
# The running products that a thread of `scan_columns` has registers for.
_MOST_SCALED_BYTES = 32

_ROWS = Prices(
    4460, 0, 0.0347, Steps(0, 649, 19.4, 20.3, 0), Steps(0, 0.435, 0.0289, 0.0623, 0.115)
)
_CHAINED_ROWS = Prices(
    4340, 1780, 0.033, Steps(543, 287, 15.4, 33.3, 27.7), Steps(0, 1.29, 0.0248, 0.0393, 0.311)
)
_COLUMNS = Prices(4620, 0, 0.042, Steps(0, 1160, 7, 10.7, 16.1), Steps(0, 0, 0.106, 0.0547, 0.282))
_CHAINED_COLUMNS = Prices(
    4410, 2710, 0.0385, Steps(1770, 219, 0, 0, 34.7), Steps(0, 0, 0.115, 0.104, 0.238)
)


@dataclass(frozen=True, kw_only=True)
class ScanProblem(Problem):
    """The output leads `rows`."""

    input: TensorInfo
    rows: Rows
    terms: Terms

    @cached_property
    def tensors(self) -> list[Argument]:
        rows = self.rows
        return [rows.shapes()[0], rows.argument(self.input), rows.argument(self.output)]

    @cached_property
    def is_across(self) -> bool:
        """Whether neighbouring lanes had better take neighbouring rows."""
        return self.rows.is_outer or self.rows.width < _SHORTEST_SHUFFLED

    @cached_property
    def packs_per_row(self) -> int:
        """With room for the most by which a row can start past a pack's alignment."""
        pack, (across, along) = self.terms.widest_pack, self.rows.strides(self.output)
        aligned = math.gcd(pack, self.output.phase // self.output.dtype.itemsize, *across)
        return ceil_div(self.rows.width + (pack - aligned) * (along == [1]), pack)

    @cached_property
    def reads_packs(self) -> bool:
        """Whether the input's rows are contiguous, and as far off alignment as the output's."""
        (own, along), (others, _) = map(self.rows.strides, (self.input, self.output))
        skews = ((a - b) % self.terms.widest_pack for a, b in zip(own, others, strict=True))
        return along == [1] and not any(skews)

    @cached_property
    def pack_across(self) -> int:
        widest = self.terms.widest_pack
        if self.terms.result in FLOAT8:
            widest = min(widest, 8)  # The totals of more would spill.
        if self.terms.is_scaled:
            widest = min(widest, _MOST_SCALED_BYTES // self.terms.accumulator_bytes)
        return widest if self.rows.transposed().pack(self.input, self.output) >= widest else 1

    def features(self) -> Features:
        rows = self.rows if not self.is_across else self.rows.transposed()
        traits = {"across": self.is_across, "dense": rows.strides(self.input)[1][0] == 1}
        traits["packed"] = self.is_across and self.pack_across > 1
        sizes = {"rows": self.rows.count, "width": self.rows.width}
        return Features("cumulate/1", [self.input.dtype, self.output.dtype], traits, sizes)


def _fits(problem: ScanProblem, tile_bytes: int) -> bool:
    """Whether two blocks fit in a multiprocessor, so that one can load while the other waits."""
    return problem.card.resident_blocks(tile_bytes) >= 2


class _Scanning(Priced[ScanProblem]):
    other_sources = (CLEAR,)
    is_chained: ClassVar[bool]


def _work(problem: ScanProblem, tiling: Tiling, threads: int, tile: Steps, tile_bytes: int) -> Work:
    """From what a thread does for one tile."""
    chained = tiling.chained and tiling.tiles > 1
    blocks, walked = (
        (tiling.strands * tiling.tiles, 1) if chained else (tiling.strands, tiling.tiles)
    )
    # A tile waits on each level of its chain.
    levels = math.log(tiling.tiles, tiling.radix) if chained else 0
    steps = Steps(1 + levels, *(walked * each for each in tile[1:]))
    moved = problem.output.numel * (problem.input.dtype.itemsize + problem.output.dtype.itemsize)
    return Work(blocks, threads, steps, moved, 48, tile_bytes, later_launches=chained)


class _Along(_Scanning):
    source = ROWS_SOURCE

    def work(self, problem: ScanProblem, config: Config) -> Work:
        tiles, pack = self._tiles(problem, config), problem.terms.widest_pack
        rounds, (step,) = tiles.rounds_taken, problem.rows.strides(problem.input)[1]
        # Packs past a row's end go element by element, and hold up the warp that has them.
        idle = 1 - problem.packs_per_row / (tiles.tiling.tiles * tiles.lanes * rounds)
        singly = min(idle * max(tiles.lanes // WARP, 1), 1) if problem.reads_packs else 1
        sharing = min(tiles.block // tiles.lanes, 2)  # The rows of a block find sectors in L1.
        tile = Steps(
            trips=1 if problem.reads_packs or problem.input.dtype.itemsize >= 4 else rounds,
            elements=rounds * (pack + 2),
            exchanges=rounds * pack * singly,
            strays=rounds * pack * (step != 1) * min(step / WARP, 1) / sharing,
        )
        return _work(problem, tiles.tiling, tiles.block, tile, tiles.block * rounds * WIDEST_ACCESS)

    def allows(self, problem: ScanProblem, config: Config) -> bool:
        return _fits(problem, config["threads"] * config["rounds"] * WIDEST_ACCESS)

    def launches(self, problem: ScanProblem, config: Config) -> list[Launch]:
        length = problem.rows.indexer.offset(problem.rows.width)
        tiles = self._tiles(problem, config)
        return tiles.launches(problem.tensors, [length, length], problem.scratch_slot(0))

    def _tiles(self, problem: ScanProblem, config: Config) -> RowTiles:
        sizes = problem.rows.count, problem.packs_per_row, config["threads"], config["rounds"]
        return RowTiles(problem.terms, *sizes, self.is_chained, config.get("ahead_mib", 0) << 20)


class WalkedRows(_Along):
    name, fitted = "rows", _ROWS
    is_chained = False
    space = {"threads": (128, 256), "rounds": (3, 5, 7, 9, 13)}

    def takes(self, problem: ScanProblem) -> bool:
        return not problem.rows.is_outer

    def suits(self, problem: ScanProblem) -> bool:
        fills_gpu = problem.rows.count >= 4 * problem.multiprocessors
        return not problem.is_across and (fills_gpu or problem.packs_per_row <= _LONGEST_WALK)


class ChainedRows(_Along):
    name, fitted = "chained_rows", _CHAINED_ROWS
    is_chained = True
    space = {"threads": (128, 256), "rounds": (3, 7, 9, 11, 13), "ahead_mib": (0, 4, 6, 9)}

    def takes(self, problem: ScanProblem) -> bool:
        return not problem.rows.is_outer and problem.packs_per_row > 256 * 3

    def suits(self, problem: ScanProblem) -> bool:
        return not problem.is_across

    def candidates(self, problem: ScanProblem) -> Iterable[Config]:
        if problem.packs_per_row >= _SHORTEST_PREFETCHED:
            return [{"threads": 128, "rounds": 11, "ahead_mib": 6}]
        # A thread adds its elements in turn, and over more rounds their errors would show.
        return (x for x in self.configs(problem) if not x["ahead_mib"] and x["rounds"] <= 11)

    def scratch(self, problem: ScanProblem, config: Config) -> list[int]:
        return [self._tiles(problem, config).tiling.workspace_bytes]


@dataclass(frozen=True)
class _ColumnTiles:
    """The geometry of `scan_columns`.

    A block has up to `threads`, each of which holds up to `thread_bytes`. It takes `strip_bytes` of
    each position, or more where rows are too short for all its layers.
    """

    problem: ScanProblem
    chained: bool
    threads: int
    strip_bytes: int
    thread_bytes: int

    @cached_property
    def tiling(self) -> Tiling:
        rows, strip = self.problem.rows, self._lanes * self.problem.pack_across
        tiles = ceil_div(rows.width, self._layers * self._steps)
        carry_bytes = strip * self.problem.terms.chained_bytes
        return Tiling(ceil_div(rows.count, strip), tiles, self._layers, carry_bytes, self.chained)

    def launches(self) -> list[Launch]:
        problem, lanes, layers, tiling = self.problem, self._lanes, self._layers, self.tiling
        terms, pack, tensors = problem.terms, problem.pack_across, problem.tensors
        steps = ceil_div(problem.rows.width, tiling.tiles * layers)
        length = problem.rows.indexer.offset(problem.rows.width)
        tile_bytes = lanes * layers * steps * pack * terms.source.itemsize
        cell_bytes = lanes * (layers + 1) * pack * terms.accumulator_bytes
        return tiling.launches(
            Kernel(COLUMNS_SOURCE, instantiate("scan_columns", *terms.types, pack, *tensors)),
            lanes * layers,
            [*tensors, length, *map(u32, (terms.exclusive, lanes, steps))],
            problem.scratch_slot(0),
            shared_bytes=tile_bytes + cell_bytes,
        )

    def work(self) -> Work:
        problem, tiling, lanes, layers = self.problem, self.tiling, self._lanes, self._layers
        pack, size = problem.pack_across, problem.input.dtype.itemsize
        steps = ceil_div(problem.rows.width, tiling.tiles * layers)
        is_stepped = problem.rows.strides(problem.input)[0][0] != 1
        tile = Steps(
            trips=ceil_div(steps, 16) if pack * size < 4 else 1,
            elements=steps * (pack + 2),
            exchanges=pack * layers.bit_length(),
            strays=steps * (1 if is_stepped else 1 / lanes),
        )
        cell_bytes = pack * problem.terms.accumulator_bytes
        shared_bytes = lanes * layers * (steps * pack * size + cell_bytes)
        return _work(problem, tiling, lanes * layers, tile, shared_bytes)

    @cached_property
    def _pack_bytes(self) -> int:
        """A narrow element counts as a word, or a strip would need too many lanes."""
        terms = self.problem.terms
        return max(self.problem.pack_across * WIDEST_ACCESS // terms.widest_pack, 4)

    @cached_property
    def _steps(self) -> int:
        return self.thread_bytes // self._pack_bytes

    @cached_property
    def _lanes_needed(self) -> int:
        return power_of_two(self.problem.rows.count // self.problem.pack_across)

    @cached_property
    def _layers(self) -> int:
        lanes = min(self.strip_bytes // self._pack_bytes, self._lanes_needed, self.threads // 2)
        needed = power_of_two(ceil_div(self.problem.rows.width, self._steps))
        return min(self.threads // lanes, needed, WARP)

    @cached_property
    def _lanes(self) -> int:
        return min(self.threads // self._layers, max(self._lanes_needed, WARP // self._layers))


class _Across(_Scanning):
    source = COLUMNS_SOURCE

    def allows(self, problem: ScanProblem, config: Config) -> bool:
        return _fits(problem, config["threads"] * config["thread_bytes"])

    def work(self, problem: ScanProblem, config: Config) -> Work:
        return _ColumnTiles(problem, self.is_chained, **config).work()

    def launches(self, problem: ScanProblem, config: Config) -> list[Launch]:
        return _ColumnTiles(problem, self.is_chained, **config).launches()


class WalkedColumns(_Across):
    name, fitted = "columns", _COLUMNS
    is_chained = False
    space = {"threads": (128, 256, 512), "strip_bytes": (128, 256), "thread_bytes": (64, 128, 256)}

    def suits(self, problem: ScanProblem) -> bool:
        fills_gpu = problem.rows.count >= 2 * WARP * problem.multiprocessors
        return problem.is_across and (fills_gpu or problem.rows.width <= _LONGEST_WALK)


class ChainedColumns(_Across):
    name, fitted = "chained_columns", _CHAINED_COLUMNS
    is_chained = True
    space = {"threads": (256, 512), "strip_bytes": (128, 256), "thread_bytes": (128, 256)}

    def allows(self, problem: ScanProblem, config: Config) -> bool:
        """Every tile needs scratch for each of its rows, so short ones are ruled out."""
        return super().allows(problem, config) and config["threads"] >= 2 * config["strip_bytes"]

    def takes(self, problem: ScanProblem) -> bool:
        smallest = {"threads": 256, "strip_bytes": 128, "thread_bytes": 128}
        return problem.rows.is_outer and self._tiling(problem, smallest).tiles > 1

    def scratch(self, problem: ScanProblem, config: Config) -> list[int]:
        return [self._tiling(problem, config).workspace_bytes]

    def _tiling(self, problem: ScanProblem, config: Config) -> Tiling:
        return _ColumnTiles(problem, True, **config).tiling
