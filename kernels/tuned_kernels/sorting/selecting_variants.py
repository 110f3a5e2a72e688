"""The variants that find ranks by radix selection, for `topk`, `median` and `quantile`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from tuned_kernels.runtime.arguments import Argument, compound, pointer, u32
from tuned_kernels.runtime.costs import Priced, Prices, Steps, Work
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.sorting.network import Network, stages
from tuned_kernels.sorting.passes import RADIX_SOURCES, RadixPasses
from tuned_kernels.sorting.problem import ListingProblem, OrderProblem
from tuned_kernels.sorting.views import STATIC_BYTES, Source

_HERE = Path(__file__).parent
_BUCKETS = 256
# The largest k that a block keeps in shared memory.
MOST_TAKEN = 2048
# Each query is a selection of its own, so beyond these a sort is cheaper.
_MOST_QUERIES = 6

_RANKS = Prices(
    5120, 0, 0.0583, Steps(327, 574, 2.23, 0, 38.8), Steps(0.167, 0.0247, 0.0647, 0, 0.488)
)
_LEAST = Prices(
    5830, 0, 0.0893, Steps(316, 662, 5.87, 168, 32.5), Steps(0.16, 0, 0.0504, 0.113, 0.504)
)
_GRID = Prices(
    3530, 2300, 0.109, Steps(428, 64, 0.0536, 0, 0.736), Steps(0.207, 0.327, 0.0261, 0, 0.492)
)


def fits_a_block(problem: OrderProblem) -> bool:
    """A block counts in 32 bits. Rows shorter than this would leave most of it idle."""
    return 128 <= problem.rows.width < 2**30


def sweeps_of(problem: OrderProblem) -> int:
    """The usual passes of a selection. Wide keys are settled early, and narrow ones have ties."""
    return 4 if problem.input.dtype.itemsize <= 2 else 5


def trips_of(keys: int) -> int:
    """A thread's trips to memory for so many keys: eight at a time, and the rest in pairs."""
    return keys // 8 + ceil_div(keys % 8, 2)


def _queries(problem: OrderProblem) -> int:
    return 1 if isinstance(problem, ListingProblem) else problem.count


class InBlock(Priced[OrderProblem]):
    name = "block"
    source = _HERE / "select_block.cu"
    space = {"threads": (32, 64, 128, 256, 512, 1024), "staged": (True, False)}

    def takes(self, problem: OrderProblem) -> bool:
        return fits_a_block(problem) and problem.count <= MOST_TAKEN

    def suits(self, problem: OrderProblem) -> bool:
        rows = problem.rows
        is_sparing = 4 * problem.count <= rows.width and _queries(problem) <= _MOST_QUERIES
        return rows.width > 128 * _queries(problem) and is_sparing

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        has_work = config["threads"] <= problem.rows.width
        return has_work and problem.source.has_room(self._shared_bytes(problem, config["staged"]))

    def candidates(self, problem: OrderProblem) -> Iterable[Config]:
        """Many small blocks would evict the rows that they reread, or sectors that they share."""
        staged = problem.source.has_room(self._shared_bytes(problem, True))
        is_cached = problem.rows.is_outer or not staged
        least = min(problem.rows.width // 32, 1024) if is_cached else 0
        every = self.configs(problem)
        return (each for each in every if each["staged"] == staged and each["threads"] >= least)

    def prices(self, problem: OrderProblem, config: Config) -> Prices:
        return _LEAST if isinstance(problem, ListingProblem) else _RANKS

    def work(self, problem: OrderProblem, config: Config) -> Work:
        threads, staged = config["threads"], config["staged"]
        keys, sweeps = ceil_div(problem.rows.width, threads), _queries(problem) * sweeps_of(problem)
        reads = 1 if staged else sweeps
        steps = Steps(
            starts=sweeps,
            trips=reads * trips_of(keys),
            elements=sweeps * keys,
            exchanges=stages(problem.count) * ceil_div(problem.count, 2 * threads),
            strays=reads * keys * problem.strays(WARP),
        )
        shared_bytes = self._shared_bytes(problem, staged) + 4 * _BUCKETS
        return Work(problem.rows.count, threads, steps, problem.moved_bytes, 32, shared_bytes)

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        name = "select_least" if isinstance(problem, ListingProblem) else "select_ranks"
        threads, staged = config["threads"], config["staged"]
        arguments = [problem.source.argument, problem.results]
        kernel = Kernel(self.source, instantiate(name, threads, staged, *arguments))
        blocks, shared_bytes = problem.rows.count, self._shared_bytes(problem, staged)
        return [Launch(kernel, blocks, threads, arguments, shared_bytes, static_bytes=STATIC_BYTES)]

    def _shared_bytes(self, problem: OrderProblem, staged: bool) -> int:
        source = problem.source
        taken = (problem.count + 1) * source.entry_bytes(4) * isinstance(problem, ListingProblem)
        return taken + staged * source.width * source.dtype.itemsize


class AcrossGrid(Priced[OrderProblem]):
    name, fitted = "grid", _GRID
    source = _HERE / "select_grid.cu"
    other_sources: ClassVar[tuple[Path | str, ...]] = (CLEAR,)
    space = {"blocks": (512, 1024, 2048)}
    _THREADS = 256
    _LEAST_SHARE = 16 * _THREADS

    def takes(self, problem: OrderProblem) -> bool:
        return problem.rows.width >= self._LEAST_SHARE and _queries(problem) <= 2 * _MOST_QUERIES

    def suits(self, problem: OrderProblem) -> bool:
        return 2 * problem.count <= problem.rows.width and _queries(problem) <= _MOST_QUERIES

    def candidates(self, problem: OrderProblem) -> Iterable[Config]:
        return [{"blocks": 512}]

    def work(self, problem: OrderProblem, config: Config) -> Work:
        shares, share = self._shares(problem, config)
        sweeps = problem.input.dtype.itemsize + 1 + isinstance(problem, ListingProblem)
        keys = sweeps * share // self._THREADS
        steps = Steps(sweeps, keys / 8, keys, strays=keys * problem.strays(WARP))
        blocks, moved = self._searches(problem) * shares, sweeps * problem.moved_bytes
        later = sweeps + 1 + 2 * isinstance(problem, ListingProblem)
        return Work(blocks, self._THREADS, steps, moved, later_launches=later)

    def scratch(self, problem: OrderProblem, config: Config) -> list[int]:
        """The counts, and a summary of at most three 64-bit words for each block."""
        shares, _ = self._shares(problem, config)
        return [self._count_bytes(problem), self._searches(problem) * shares * 24]

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        counts = pointer("void", problem.scratch_slot(0))
        passes = (
            self._launch("count_buckets", problem, config, u32(number))
            for number in range(problem.input.dtype.itemsize)
        )
        return [clear(counts, self._count_bytes(problem)), *passes, *self._finish(problem, config)]

    def _finish(self, problem: OrderProblem, config: Config) -> list[Launch]:
        of_blocks = pointer("void", problem.scratch_slot(1))
        answering = self._launch("answer_search", problem, config, of_blocks)
        return [
            self._launch("find_neighbours", problem, config, of_blocks),
            answering._replace(blocks=self._searches(problem)),
        ]

    def _launch(
        self, name: str, problem: OrderProblem, config: Config, *others: Argument
    ) -> Launch:
        shares, share = self._shares(problem, config)
        counts = pointer("void", problem.scratch_slot(0))
        arguments = [problem.source.argument, problem.results]
        kernel = Kernel(self.source, instantiate(name, self._THREADS, *arguments))
        arguments += [compound("Searches", counts, u32(shares), u32(share)), *others]
        blocks = self._searches(problem) * shares
        return Launch(kernel, blocks, self._THREADS, arguments, is_dependent=True)

    def _searches(self, problem: OrderProblem) -> int:
        return problem.rows.count * _queries(problem)

    def _count_bytes(self, problem: OrderProblem) -> int:
        return self._searches(problem) * problem.input.dtype.itemsize * _BUCKETS * 8

    def _shares(self, problem: OrderProblem, config: Config) -> tuple[int, int]:
        """The blocks of one search, and the keys that each takes."""
        width, least = problem.rows.width, self._LEAST_SHARE
        wanted = max(ceil_div(config["blocks"], self._searches(problem)), ceil_div(width, 2**30))
        share = least * ceil_div(width, least * wanted)
        return ceil_div(width, share), share


class PickAcrossGrid(AcrossGrid):
    """For `topk`: lists the places of each row's k, and sorts only those."""

    other_sources = RADIX_SOURCES

    def scratch(self, problem: OrderProblem, config: Config) -> list[int]:
        picks = problem.rows.count * problem.count * problem.source.place_bytes
        return [*super().scratch(problem, config), picks, self._passes(problem).workspace_bytes]

    def _finish(self, problem: OrderProblem, config: Config) -> list[Launch]:
        of_blocks, picks = (pointer("void", problem.scratch_slot(number)) for number in (1, 2))
        launches = [
            self._launch("count_claims", problem, config, of_blocks),
            self._launch("list_picks", problem, config, of_blocks, picks),
        ]
        if (network := Network.usual(self._picked(problem))).fits:
            return [*launches, network.launch(problem.results)]
        return launches + self._passes(problem).launches(problem.results, problem.scratch_slot(3))

    def _picked(self, problem: OrderProblem) -> Source:
        return problem.source.picked(pointer("void", problem.scratch_slot(2)), problem.count)

    def _passes(self, problem: OrderProblem) -> RadixPasses:
        picked = self._picked(problem)
        return RadixPasses(picked, 8 * picked.dtype.itemsize, *RadixPasses.usual_tile(picked))
