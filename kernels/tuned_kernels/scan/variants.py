"""The variants of a scan: lanes along rows or across them, and blocks that walk or are chained."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from tuned_kernels.runtime.arguments import Argument, u32
from tuned_kernels.runtime.dtypes import FLOAT8
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR
from tuned_kernels.scan.tiling import COLUMNS_SOURCE, ROWS_SOURCE, RowTiles, Terms, Tiling

# A row of fewer elements is quicker for one thread than for shuffles.
_SHORTEST_SHUFFLED = 8
# Walking so few tiles of a strip takes no longer than the launch that clears a chain.
_LONGEST_SHORT_WALK = 4
# Up to so many packs for each multiprocessor, a chain's time is that of one tile.
_MOST_IN_SMALL_TILES = 3072
# The running products that a thread of `scan_columns` has registers for.
_MOST_SCALED_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class ScanProblem(Problem):
    """The output leads `rows`."""

    input: TensorInfo
    rows: Rows
    terms: Terms

    @property
    def tensors(self) -> list[Argument]:
        rows = self.rows
        return [rows.shapes()[0], rows.argument(self.input), rows.argument(self.output)]

    @property
    def is_across(self) -> bool:
        """Whether neighbouring lanes had better take neighbouring rows."""
        return self.rows.is_outer or self.rows.width < _SHORTEST_SHUFFLED

    @property
    def packs_per_row(self) -> int:
        """With room for the most by which a row can start past a pack's alignment."""
        pack, (across, along) = self.terms.widest_pack, self.rows.strides(self.output)
        aligned = math.gcd(pack, self.output.phase // self.output.dtype.itemsize, *across)
        return ceil_div(self.rows.width + (pack - aligned) * (along == [1]), pack)

    @property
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


class _Along(Variant[ScanProblem]):
    source, other_sources = ROWS_SOURCE, (CLEAR,)
    is_chained: ClassVar[bool]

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
    name = "rows"
    is_chained = False
    space = {"threads": (128, 256), "rounds": (3, 5, 7, 9, 13)}

    def takes(self, problem: ScanProblem) -> bool:
        return not problem.rows.is_outer

    def suits(self, problem: ScanProblem) -> bool:
        is_short = self._tiles(problem, self.default(problem)).tiling.tiles <= 1
        fills_gpu = problem.rows.count >= 4 * problem.multiprocessors
        return not problem.is_across and (is_short or fills_gpu)

    def default(self, problem: ScanProblem) -> Config:
        return {"threads": 256, "rounds": 9}


class ChainedRows(_Along):
    name = "chained_rows"
    is_chained = True
    space = {"threads": (128, 256), "rounds": (3, 7, 9, 11, 13), "ahead_mib": (0, 4, 6, 9)}

    def takes(self, problem: ScanProblem) -> bool:
        tiles = self._tiles(problem, self.default(problem)).tiling.tiles
        return not problem.rows.is_outer and tiles > 1

    def suits(self, problem: ScanProblem) -> bool:
        return not problem.is_across

    def default(self, problem: ScanProblem) -> Config:
        packs = problem.rows.count * problem.packs_per_row
        if packs <= _MOST_IN_SMALL_TILES * problem.multiprocessors:
            return {"threads": 256, "rounds": 3, "ahead_mib": 0}
        return {"threads": 128, "rounds": 11, "ahead_mib": 6}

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

    @property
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

    @property
    def _pack_bytes(self) -> int:
        """A narrow element counts as a word, or a strip would need too many lanes."""
        terms = self.problem.terms
        return max(self.problem.pack_across * WIDEST_ACCESS // terms.widest_pack, 4)

    @property
    def _steps(self) -> int:
        return self.thread_bytes // self._pack_bytes

    @property
    def _lanes_needed(self) -> int:
        return power_of_two(self.problem.rows.count // self.problem.pack_across)

    @property
    def _layers(self) -> int:
        lanes = min(self.strip_bytes // self._pack_bytes, self._lanes_needed, self.threads // 2)
        needed = power_of_two(ceil_div(self.problem.rows.width, self._steps))
        return min(self.threads // lanes, needed, WARP)

    @property
    def _lanes(self) -> int:
        return min(self.threads // self._layers, max(self._lanes_needed, WARP // self._layers))


class _Across(Variant[ScanProblem]):
    source, other_sources = COLUMNS_SOURCE, (CLEAR,)
    is_chained: ClassVar[bool]

    def allows(self, problem: ScanProblem, config: Config) -> bool:
        return _fits(problem, config["threads"] * config["thread_bytes"])

    def default(self, problem: ScanProblem) -> Config:
        return {"threads": 256, "strip_bytes": 128, "thread_bytes": 128}

    def launches(self, problem: ScanProblem, config: Config) -> list[Launch]:
        return _ColumnTiles(problem, self.is_chained, **config).launches()


class WalkedColumns(_Across):
    name = "columns"
    is_chained = False
    space = {"threads": (128, 256, 512), "strip_bytes": (128, 256), "thread_bytes": (64, 128, 256)}


class ChainedColumns(_Across):
    name = "chained_columns"
    is_chained = True
    space = {"threads": (256, 512), "strip_bytes": (128, 256), "thread_bytes": (128, 256)}

    def allows(self, problem: ScanProblem, config: Config) -> bool:
        """Every tile needs scratch for each of its rows, so short ones are ruled out."""
        return super().allows(problem, config) and config["threads"] >= 2 * config["strip_bytes"]

    def takes(self, problem: ScanProblem) -> bool:
        return problem.rows.is_outer and self._tiling(problem, self.default(problem)).tiles > 1

    def suits(self, problem: ScanProblem) -> bool:
        tiling = self._tiling(problem, self.default(problem))
        return tiling.tiles > _LONGEST_SHORT_WALK and tiling.strands < problem.multiprocessors

    def scratch(self, problem: ScanProblem, config: Config) -> list[int]:
        return [self._tiling(problem, config).workspace_bytes]

    def _tiling(self, problem: ScanProblem, config: Config) -> Tiling:
        return _ColumnTiles(problem, True, **config).tiling
