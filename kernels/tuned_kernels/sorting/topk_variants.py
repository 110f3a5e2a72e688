"""The variants that only `topk` has, for a small k."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

from tuned_kernels.runtime.arguments import Indexer, pointer, u32
from tuned_kernels.runtime.costs import Priced, Prices, Steps, Work
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config
from tuned_kernels.sorting.network import stages
from tuned_kernels.sorting.problem import OrderProblem
from tuned_kernels.sorting.selecting_variants import MOST_TAKEN, fits_a_block, sweeps_of, trips_of
from tuned_kernels.sorting.views import STATIC_BYTES

_HERE = Path(__file__).parent

_TOURNAMENT = Prices(
    4800, 0, 0.0157, Steps(0, 7.34, 18.4, 0, 0), Steps(0.249, 0.217, 0.0176, 0.00718, 0.0807)
)
_GROUPED = Prices(
    4310, 0, 0.0693, Steps(1080, 48.7, 34.4, 303, 133), Steps(0.507, 0, 0.112, 0.144, 0.307)
)


class Tournament(Priced[OrderProblem]):
    name, fitted = "tournament", _TOURNAMENT
    source = _HERE / "tournament.cu"
    space = {"lanes": (1, 2, 4, 8, 16, 32), "threads": (128, 256)}

    def takes(self, problem: OrderProblem) -> bool:
        has_registers = self._kept(problem) * problem.source.entry_bytes(2) <= 256
        return problem.count <= 32 and has_registers and problem.rows.width < 2**16

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        fits = self._shared_bytes(problem, config) <= 48 << 10
        return fits and (config["lanes"] == 1 or config["lanes"] <= problem.rows.width)

    def candidates(self, problem: OrderProblem) -> Iterable[Config]:
        return (each for each in self.configs(problem) if each["threads"] == 128)

    def work(self, problem: OrderProblem, config: Config) -> Work:
        lanes, threads, kept = config["lanes"], config["threads"], self._kept(problem)
        batches = ceil_div(problem.rows.width, kept * lanes)
        words = kept * problem.source.entry_bytes(2) // 4
        steps = Steps(
            starts=1 + ceil_div(problem.count, lanes),
            trips=batches,
            elements=batches * words * (stages(kept) + kept.bit_length()),
            exchanges=(lanes.bit_length() - 1) * words * kept.bit_length(),
            strays=batches * kept * problem.strays(lanes) + problem.stray_writes(lanes),
        )
        blocks = ceil_div(problem.rows.count * lanes, threads)
        return Work(blocks, threads, steps, problem.moved_bytes, 24 + 2 * words)

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        lanes, threads = config["lanes"], config["threads"]
        arguments = [problem.source.argument, problem.results]
        expression = instantiate("tournament", threads, self._kept(problem), *arguments)
        blocks = ceil_div(problem.rows.count * lanes, threads)
        arguments.append(u32(lanes.bit_length() - 1))
        shared_bytes = self._shared_bytes(problem, config)
        return [Launch(Kernel(self.source, expression), blocks, threads, arguments, shared_bytes)]

    def _kept(self, problem: OrderProblem) -> int:
        return max(power_of_two(problem.count), 4)

    def _shared_bytes(self, problem: OrderProblem, config: Config) -> int:
        rows: int = config["threads"] // config["lanes"]
        return rows * (self._kept(problem) + 1) * problem.source.entry_bytes(2)


class Grouped(Priced[OrderProblem]):
    name, fitted = "grouped", _GROUPED
    source = _HERE / "grouped.cu"
    space = {"group": (32, 64, 128, 512), "items": (8, 16), "threads": (256, 1024)}
    _READING_THREADS = 256

    def takes(self, problem: OrderProblem) -> bool:
        is_small = fits_a_block(problem) and problem.input.numel < 2**38
        return is_small and problem.count <= MOST_TAKEN and self._is_useful(problem, 32)

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        return self._is_useful(problem, config["group"]) and config["group"] <= 32 * config["items"]

    def candidates(self, problem: OrderProblem) -> Iterable[Config]:
        """The second selection reads from memory, so it is kept about as small as the first."""
        largest = max(math.isqrt(2 * problem.rows.width // problem.count), 32)
        return (x for x in self.configs(problem) if x["items"] == 16 and x["group"] <= largest)

    def work(self, problem: OrderProblem, config: Config) -> Work:
        """That of the two selections. The read before them counts as bytes."""
        group, threads, sweeps = config["group"], config["threads"], sweeps_of(problem)
        leaders = ceil_div(problem.rows.width, group * threads)
        members = ceil_div(problem.count * group, threads)
        steps = Steps(
            starts=sweeps,
            trips=sweeps * (trips_of(leaders) + trips_of(members)),
            elements=sweeps * (leaders + members),
            exchanges=stages(problem.count) * ceil_div(problem.count, 2 * threads),
            strays=sweeps * members * problem.strays(WARP),
        )
        key_bytes = problem.input.dtype.itemsize + 24 / group + 12 * problem.strays(WARP)
        return Work(problem.rows.count, threads, steps, problem.input.numel * key_bytes)

    def scratch(self, problem: OrderProblem, config: Config) -> list[int]:
        groups = ceil_div(problem.rows.width, config["group"])
        return [problem.rows.count * groups * problem.input.dtype.itemsize]

    def launches(self, problem: OrderProblem, config: Config) -> list[Launch]:
        source, group, items = problem.source, config["group"], config["items"]
        leaders = u32(ceil_div(source.width, group)), pointer("void", problem.scratch_slot(0))

        threads, spans = self._READING_THREADS, ceil_div(source.width, 32 * items)
        expression = instantiate("least_of_groups", threads, items, group, source.argument)
        arguments = [source.argument, Indexer(32).divisor(spans), *leaders]
        blocks = ceil_div(source.rows * spans, threads // 32)
        reading = Launch(Kernel(self.source, expression), blocks, threads, arguments)

        threads, arguments = config["threads"], [source.argument, problem.results]
        kernel = Kernel(self.source, instantiate("select_from_groups", threads, *arguments))
        arguments += [u32(group.bit_length() - 1), *leaders]
        shared_bytes = 2 * problem.count * source.entry_bytes(4)
        selecting = Launch(kernel, source.rows, threads, arguments, shared_bytes)
        return [reading, selecting._replace(static_bytes=STATIC_BYTES)]

    def _is_useful(self, problem: OrderProblem, group: int) -> bool:
        return problem.rows.width >= max(2 * problem.count * group, 512)
