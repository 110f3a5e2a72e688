"""How threads are dealt out to a reduction's rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from tuned_kernels.reduce.problem import ACROSS, ALONG, Reduction
from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import WARP, Launch
from tuned_kernels.runtime.variant import Config, Variant

# Enough threads for each multiprocessor to keep memory busy.
_THREADS_PER_CORE = 1024


class _Teamed(Variant[Reduction]):
    source = ALONG

    @abstractmethod
    def team(self, problem: Reduction, config: Config) -> Team: ...

    def scratch(self, problem: Reduction, config: Config) -> Sequence[int]:
        return problem.partial_bytes(self.team(problem, config))

    def launches(self, problem: Reduction, config: Config) -> list[Launch]:
        return problem.launches(self.source, self.team(problem, config), config["unroll"])


class Outer(_Teamed):
    """`spread` threads lie across the rows. Rows are split to reach `per_core` blocks on each."""

    name = "outer"
    source, other_sources = ACROSS, (ALONG,)
    space = {"spread": (8, 32), "threads": (256, 512, 1024), "unroll": (4, 8), "per_core": (1, 4)}

    def takes(self, problem: Reduction) -> bool:
        return problem.rows.is_outer

    def allows(self, problem: Reduction, config: Config) -> bool:
        """States and loads must fit in the registers, and a shifted load takes twice its size."""
        if problem.is_shifted and config["unroll"] > 4:
            return False
        return bool(config["threads"] <= 512 or problem.outer_pack * problem.state_bytes <= 32)

    def default(self, problem: Reduction) -> Config:
        """Narrow accesses need a whole warp to fill a line, and more threads to fill the bus."""
        unroll = 4 if problem.is_shifted else 8
        if problem.outer_packs >= 2 * WARP * problem.multiprocessors:
            return {"spread": 32, "threads": 256, "unroll": unroll, "per_core": 1}
        if problem.outer_pack * problem.sources[0].dtype.itemsize < 8:
            return {"spread": 32, "threads": 512, "unroll": unroll, "per_core": 4}
        full = {"spread": 8, "threads": 1024, "unroll": unroll, "per_core": 1}
        return full if self.allows(problem, full) else {**full, "threads": 512}

    def team(self, problem: Reduction, config: Config) -> Team:
        rows, packs = problem.rows, problem.outer_packs
        wanted = max(rows.width // (2 * config["unroll"]), 1)
        spread = min(config["spread"] if wanted > 1 else WARP, power_of_two(packs))
        team = Team(min(wanted, config["threads"] // spread), spread)
        blocks = config["per_core"] * problem.multiprocessors // team.grid(packs)
        return replace(team, blocks=max(min(blocks, wanted // team.lanes), 1))


class Split(_Teamed):
    """Many blocks share a row: for a whole tensor, or a few huge rows."""

    name = "split"
    space = {"threads": (256, 512, 1024), "unroll": (2, 4), "per_core": (2, 4, 8, 32)}

    def takes(self, problem: Reduction) -> bool:
        return problem.rows.width >= 4096 and problem.rows.count <= 4096

    def suits(self, problem: Reduction) -> bool:
        """It must save more than its second launch costs."""
        count = problem.rows.count
        return count < 4 * problem.multiprocessors and problem.packs > 512 * min(
            max(count, 32), 128
        )

    def default(self, problem: Reduction) -> Config:
        return {"threads": 512, "unroll": 2, "per_core": 4}

    def team(self, problem: Reduction, config: Config) -> Team:
        wanted = config["per_core"] * problem.multiprocessors // problem.rows.count
        useful = ceil_div(problem.packs, config["threads"] * config["unroll"])
        return Team(config["threads"], blocks=max(min(wanted, useful), 2))


class Long(_Teamed):
    """A block for each row."""

    name = "long"
    space = {"threads": (64, 128, 256, 512, 1024), "unroll": (2, 4, 8)}

    def takes(self, problem: Reduction) -> bool:
        return problem.packs >= 128

    def suits(self, problem: Reduction) -> bool:
        is_few = problem.rows.count * WARP < _THREADS_PER_CORE * problem.multiprocessors
        return problem.packs >= (256 if is_few else 2048)

    def allows(self, problem: Reduction, config: Config) -> bool:
        return bool(config["threads"] <= problem.packs)

    def default(self, problem: Reduction) -> Config:
        filling = ceil_div(_THREADS_PER_CORE * problem.multiprocessors, problem.rows.count)
        threads = min(max(problem.packs // 32, filling, 128), problem.packs // 4, 1024)
        return {"threads": max(power_of_two(threads), 64), "unroll": 4}

    def team(self, problem: Reduction, config: Config) -> Team:
        return Team(config["threads"])


class Short(_Teamed):
    """A warp, or a part of one, for each row. It takes any reduction."""

    name = "short"
    space = {"lanes": (1, 2, 4, 8, 16, 32), "unroll": (2, 4, 8), "threads": (128, 256)}

    def allows(self, problem: Reduction, config: Config) -> bool:
        busy = self._lanes(problem, 32) <= config["lanes"] <= self._lanes(problem, 1)
        return bool(busy and config["unroll"] <= max(ceil_div(problem.packs, config["lanes"]), 4))

    def default(self, problem: Reduction) -> Config:
        return {"lanes": self._lanes(problem, 4), "unroll": 4, "threads": 256}

    def team(self, problem: Reduction, config: Config) -> Team:
        return Team(config["lanes"], threads=config["threads"])

    @staticmethod
    def _lanes(problem: Reduction, packs_each: int) -> int:
        return min(power_of_two(ceil_div(problem.packs, packs_each)), WARP)


ONE_ROW_VARIANTS = (Split(), Long(), Short())
VARIANTS = (Outer(), *ONE_ROW_VARIANTS)
