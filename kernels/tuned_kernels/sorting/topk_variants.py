"""The variants that only `topk` has, for a small k."""

from __future__ import annotations

from pathlib import Path

from tuned_kernels.runtime.arguments import Indexer, pointer, u32
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant
from tuned_kernels.sorting.problem import OrderProblem
from tuned_kernels.sorting.selecting_variants import MOST_TAKEN, fits_a_block
from tuned_kernels.sorting.views import STATIC_BYTES

_HERE = Path(__file__).parent


class Tournament(Variant[OrderProblem]):
    name = "tournament"
    source = _HERE / "tournament.cu"
    space = {"lanes": (1, 2, 4, 8, 16, 32), "threads": (128, 256)}

    def takes(self, problem: OrderProblem) -> bool:
        has_registers = self._kept(problem) * problem.source.entry_bytes(2) <= 256
        return problem.count <= 32 and has_registers and problem.rows.width < 2**16

    def suits(self, problem: OrderProblem) -> bool:
        rows = problem.rows
        return 4 * self._kept(problem) <= rows.width <= (1024 if rows.count >= 2048 else 256)

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        fits = self._shared_bytes(problem, config) <= 48 << 10
        return fits and (config["lanes"] == 1 or config["lanes"] <= problem.rows.width)

    def default(self, problem: OrderProblem) -> Config:
        """Few lanes merge less, if their loads coalesce and there are rows to fill the GPU."""
        rows = problem.rows
        lanes = max(1 if rows.is_outer else 4, power_of_two(2**17 // rows.count))
        batches = power_of_two(ceil_div(rows.width, self._kept(problem)))
        return {"lanes": min(lanes, batches, 32), "threads": 128}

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


class Grouped(Variant[OrderProblem]):
    name = "grouped"
    source = _HERE / "grouped.cu"
    space = {"group": (32, 64, 128, 512), "items": (8, 16), "threads": (256, 1024)}
    _READING_THREADS = 256

    def takes(self, problem: OrderProblem) -> bool:
        is_small = fits_a_block(problem) and problem.input.numel < 2**38
        return is_small and problem.count <= MOST_TAKEN and self._is_useful(problem, 32)

    def suits(self, problem: OrderProblem) -> bool:
        return problem.rows.width >= max(8192, 128 * problem.count)

    def allows(self, problem: OrderProblem, config: Config) -> bool:
        return self._is_useful(problem, config["group"]) and config["group"] <= 32 * config["items"]

    def default(self, problem: OrderProblem) -> Config:
        """The two selections cost least together when they are the same size."""
        ratio = problem.rows.width // problem.count
        group = max(size for size in (32, 64, 128, 512) if size == 32 or size**2 <= 2 * ratio)
        threads = 256 if problem.rows.count >= 128 else 1024
        return {"group": group, "items": 16, "threads": threads}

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
        return [reading, selecting._replace(is_dependent=True, static_bytes=STATIC_BYTES)]

    def _is_useful(self, problem: OrderProblem, group: int) -> bool:
        return problem.rows.width >= max(2 * problem.count * group, 512)
