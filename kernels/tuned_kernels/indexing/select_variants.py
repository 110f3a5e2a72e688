"""The general `index_select` kernels: their search spaces, defaults and launch geometry."""

from __future__ import annotations

import math
from pathlib import Path

from tuned_kernels.indexing.select_problem import SECTOR_BYTES, Items, SelectProblem
from tuned_kernels.runtime.arguments import Argument, compound, pointer, u32
from tuned_kernels.runtime.layout import ceil_div, power_of_two_within
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_HERE = Path(__file__).parent
# How much of a source stays in an H100's L2 while the output streams past.
_CACHED_BYTES = 12 << 20
# Wide bands make longer bursts, which is worth a few misses.
_MOST_BAND_BYTES = 16 << 20
_NARROWEST_BAND = 256


class Strided(Variant[SelectProblem]):
    name = "strided"
    source = _HERE / "select_flat.cu"
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4, 8)}

    def default(self, problem: SelectProblem) -> Config:
        """A block that covers more of a long row finds more of its picks in L1."""
        is_along = problem.picked.strides == (1, 1)
        is_long = is_along and problem.source_rows * problem.source.dtype.itemsize >= 16 << 10
        return {"threads": 256, "unroll": 1 if problem.waves <= 2 else 8 if is_long else 4}

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        return [_flat_launch(self.source, problem, problem.elements, {**config, "stream": False})]


class Rows(Variant[SelectProblem]):
    name = "rows"
    source = _HERE / "select_flat.cu"
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4, 8), "stream": (False, True)}

    def takes(self, problem: SelectProblem) -> bool:
        return problem.words is not None

    def default(self, problem: SelectProblem) -> Config:
        return {"threads": 256, "unroll": 1 if problem.waves <= 2 else 2, "stream": True}

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        return [_flat_launch(self.source, problem, _words(problem), config)]


def _flat_launch(source: Path, problem: SelectProblem, items: Items, config: Config) -> Launch:
    indexer, picked = problem.indexer, items.picked
    dims = sorted([*items.others, picked], key=lambda dim: dim.strides[0])
    shape = indexer.shape([dim.size for dim in dims])
    views = (
        indexer.tensor(problem.output, [dim.strides[0] for dim in dims], items.ctype),
        indexer.tensor(
            problem.source, [0 if dim is picked else dim.strides[1] for dim in dims], items.ctype
        ),
        indexer.tensor(problem.index, [problem.index_stride * (dim is picked) for dim in dims]),
    )
    threads, unroll = config["threads"], config["unroll"]
    kernel = Kernel(
        source, instantiate("select_flat", threads, unroll, config["stream"], shape, *views)
    )
    blocks = ceil_div(math.prod(dim.size for dim in dims), threads * unroll)
    arguments = [shape, *views, indexer.offset(picked.strides[1]), problem.bounds]
    return Launch(kernel, blocks, threads, arguments)


class _TileVariant(Variant[SelectProblem]):
    """A block copies a band that is `lanes` words wide, and each thread `rows` rows of it."""

    space = {
        "threads": (128, 256, 512),
        "lanes": (8, 16, 32, 64, 128, 256),
        "rows": (1, 2, 4, 8),
        "stream": (False, True),
    }

    def takes(self, problem: SelectProblem) -> bool:
        """A block stays within one matrix, so many tiny ones would leave it all but idle."""
        if problem.words is None:
            return False
        row, *outer = problem.words.others
        return not outer or row.size * problem.picked.size >= 128

    def allows(self, problem: SelectProblem, config: Config) -> bool:
        half_idle = config["lanes"] >= max(2 * _words(problem).others[0].size, 16)
        return bool(config["lanes"] <= config["threads"] and not half_idle)

    def _with_band(self, problem: SelectProblem, band_bytes: int) -> Config:
        """The default with the widest band that is no wider than `band_bytes` or the row."""
        words = _words(problem)
        limit = max(min(band_bytes // words.size, words.others[0].size, 128), 8)
        return {"threads": 256, "lanes": power_of_two_within(limit), "rows": 4, "stream": True}

    def _copy(
        self, problem: SelectProblem, config: Config, *extra: Argument, by_band: bool
    ) -> Launch:
        indexer, words = problem.indexer, _words(problem)
        (row, *outer), picked = words.others, words.picked
        bands = ceil_div(row.size, config["lanes"])
        runs = ceil_div(picked.size, config["threads"] // config["lanes"] * config["rows"])
        sizes = [*((runs, bands) if by_band else (bands, runs)), *(dim.size for dim in outer)]
        out, source = (
            indexer.tensor(tensor, [dim.strides[n] for dim in (row, picked, *outer)], words.ctype)
            for n, tensor in enumerate((problem.output, problem.source))
        )
        tiles, index = indexer.shape(sizes), _index(problem)
        settings = (config[name] for name in self.space)
        expression = instantiate(f"select_{self.name}", *settings, tiles, out, index)
        extents = map(indexer.offset, (row.size, picked.size))
        arguments = [tiles, *extents, out, source, index, problem.bounds, *extra]
        return Launch(
            Kernel(self.source, expression), math.prod(sizes), config["threads"], arguments
        )


class Banded(_TileVariant):
    name = "banded"
    source = _HERE / "select_banded.cu"

    def suits(self, problem: SelectProblem) -> bool:
        """Where rows end within sectors, so do bands, and those sectors are moved twice."""
        band_stays_cached = problem.source_rows * _NARROWEST_BAND <= _cached_bytes(problem)
        picks_per_row = 2 if problem.row_bytes % SECTOR_BYTES else 0.5
        return _rereads_memory(problem, picks_per_row=picks_per_row) and band_stays_cached

    def default(self, problem: SelectProblem) -> Config:
        band_bytes = problem.card.cached_bytes(_MOST_BAND_BYTES) // problem.source_rows
        return self._with_band(problem, band_bytes)

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        return [self._copy(problem, config, by_band=True)]


class Inverted(_TileVariant):
    name = "inverted"
    source = _HERE / "select_inverted.cu"
    _SORT_THREADS = 256

    def takes(self, problem: SelectProblem) -> bool:
        """The sort counts in 32 bits."""
        return super().takes(problem) and max(problem.source_rows, problem.picked.size) < 2**31

    def suits(self, problem: SelectProblem) -> bool:
        return _rereads_memory(problem, picks_per_row=1.5)

    def default(self, problem: SelectProblem) -> Config:
        return self._with_band(problem, problem.row_bytes)

    def scratch(self, problem: SelectProblem, config: Config) -> tuple[int, int]:
        return 4 * (problem.source_rows + 2), 4 * problem.picked.size

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        count, picks, index = problem.source_rows + 1, problem.picked.size, _index(problem)
        counters, targets = (pointer("u32", problem.scratch_slot(n)) for n in range(2))
        groups = compound("Groups", counters, u32(count))

        def sort_step(name: str, items: int, *arguments: Argument) -> Launch:
            typed = [index] if index in arguments else []
            kernel = Kernel(self.source, instantiate(name, self._SORT_THREADS, *typed))
            blocks = ceil_div(items, self._SORT_THREADS)
            return Launch(kernel, blocks, self._SORT_THREADS, [groups, *arguments])

        return [
            sort_step("clear_groups", count + 1),
            sort_step("count_groups", picks, index, u32(picks)),
            sort_step("place_groups", count),
            sort_step("list_targets", picks, index, u32(picks), targets),
            self._copy(problem, config, targets, by_band=False),
        ]


def _cached_bytes(problem: SelectProblem) -> int:
    return problem.card.cached_bytes(_CACHED_BYTES)


def _rereads_memory(problem: SelectProblem, *, picks_per_row: float) -> bool:
    """Whether a plain row copy would fetch much of the source from memory more than once."""
    return (
        problem.row_bytes >= 2 * _NARROWEST_BAND
        and problem.source_rows * problem.row_bytes > 2 * _cached_bytes(problem)
        and problem.picked.size >= picks_per_row * problem.source_rows
    )


def _words(problem: SelectProblem) -> Items:
    assert problem.words is not None
    return problem.words


def _index(problem: SelectProblem) -> Argument:
    return problem.indexer.tensor(problem.index, [problem.index_stride])
