"""How threads are dealt out to a reduction's rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from tuned_kernels.reduce.problem import ACROSS, ALONG, Reduction
from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime.costs import Priced, Prices, Steps, Work
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import WARP, Launch
from tuned_kernels.runtime.variant import Config

_OUTER = Prices(
    4450, 1190, 0.0364, Steps(381, 324, 1.54, 4.57, 155), Steps(0.574, 0, 0.0123, 0, 0.269)
)
_SPLIT = Prices(
    5350, 334, 0.0289, Steps(555, 185, 2.23, 0, 4.4), Steps(0.139, 0.0752, 0.0146, 0.0271, 0.881)
)
_LONG = Prices(
    4680, 0, 0.0306, Steps(417, 327, 4.5, 0, 37.3), Steps(0.269, 0, 0.0107, 0.0354, 0.395)
)
_SHORT = Prices(
    4650, 0, 0.033, Steps(0, 338, 4.39, 0, 20.7), Steps(0.292, 0.106, 0.0059, 0.0239, 0.246)
)


class _Teamed(Priced[Reduction]):
    source = ALONG

    @abstractmethod
    def team(self, problem: Reduction, config: Config) -> Team: ...

    def scratch(self, problem: Reduction, config: Config) -> Sequence[int]:
        return problem.partial_bytes(self.team(problem, config))

    def launches(self, problem: Reduction, config: Config) -> list[Launch]:
        return problem.launches(self.source, self.team(problem, config), config["unroll"])

    def work(self, problem: Reduction, config: Config) -> Work:
        rows, team, unroll = problem.rows, self.team(problem, config), config["unroll"]
        members = team.span * team.blocks
        trips, loads = ceil_div(problem.packs, members * unroll), problem.packs / members
        # The rows of one warp share sectors if they are neighbours, and its lanes if they are not.
        abreast = max(WARP // team.span, 1) if rows.is_outer else min(team.span, WARP)
        ends = ceil_div(problem.pack, members) if rows.width % problem.pack else 0
        steps = Steps(
            trips=trips + ends,
            elements=trips * unroll * (problem.pack + 2) * problem.reducer.effort,
            exchanges=_levels(team) * problem.reducer.effort,
            strays=loads / abreast,
        )
        return _work(problem, team, rows.count, steps, registers=32 if unroll == 2 else 40)


def _levels(team: Team) -> int:
    """Of the tree that totals a row in a block. Warps meet at a barrier, and then shuffle again."""
    return (WARP // team.spread).bit_length() * 2 if team.span > WARP else team.lanes.bit_length()


def _work(problem: Reduction, team: Team, teams: int, steps: Steps, registers: int) -> Work:
    read = problem.rows.count * problem.rows.width * sum(x.dtype.itemsize for x in problem.sources)
    grid, threads = team.grid(teams), team.block_threads
    return Work(grid, threads, steps, read, registers, later_launches=team.blocks > 1)


class Outer(_Teamed):
    """`spread` threads lie across the rows. Rows are split to reach `per_core` blocks on each."""

    name, fitted = "outer", _OUTER
    source, other_sources = ACROSS, (ALONG,)
    space = {"spread": (8, 32), "threads": (256, 512, 1024), "unroll": (4, 8), "per_core": (1, 4)}

    def takes(self, problem: Reduction) -> bool:
        return problem.rows.is_outer

    def allows(self, problem: Reduction, config: Config) -> bool:
        """States and loads must fit in the registers, and a shifted load takes twice its size."""
        if problem.is_shifted and config["unroll"] > 4:
            return False
        return bool(config["threads"] <= 512 or problem.outer_pack * problem.state_bytes <= 32)

    def candidates(self, problem: Reduction) -> Iterable[Config]:
        """Eight wide packs are a burst. More would leave few rows with many partial results."""
        is_wide = problem.outer_pack * problem.sources[0].dtype.itemsize >= 8
        widest = 8 if is_wide and problem.rows.across[0].size <= 1024 else WARP
        return (each for each in self.configs(problem) if each["spread"] <= widest)

    def work(self, problem: Reduction, config: Config) -> Work:
        team, unroll, pack = self.team(problem, config), config["unroll"], problem.outer_pack
        loads = ceil_div(problem.rows.width, team.span // team.spread * team.blocks)
        effort = pack * problem.reducer.effort
        line_share = 128 / (team.spread * pack * problem.sources[0].dtype.itemsize)
        steps = Steps(
            starts=1 + effort / 8,
            trips=loads // unroll + ceil_div(loads % unroll, 3) + problem.is_shifted,
            elements=loads * (effort + 2 + 4 * problem.is_shifted),
            exchanges=(_levels(team) + team.span // WARP * team.spread // WARP) * effort,
            strays=loads * max(line_share, 1) / WARP * (1 + problem.is_shifted),
        )
        return _work(problem, team, problem.outer_packs, steps, registers=64)

    def team(self, problem: Reduction, config: Config) -> Team:
        rows, packs = problem.rows, problem.outer_packs
        wanted = max(rows.width // (2 * config["unroll"]), 1)
        spread = min(config["spread"] if wanted > 1 else WARP, power_of_two(packs))
        team = Team(min(wanted, config["threads"] // spread), spread)
        blocks = config["per_core"] * problem.multiprocessors // team.grid(packs)
        return replace(team, blocks=max(min(blocks, wanted // team.lanes), 1))


class Split(_Teamed):
    """Many blocks share a row: for a whole tensor, or a few huge rows."""

    name, fitted = "split", _SPLIT
    space = {"threads": (256, 512, 1024), "unroll": (2, 4), "per_core": (2, 4, 8, 32)}

    def takes(self, problem: Reduction) -> bool:
        return problem.rows.width >= 4096 and problem.rows.count <= 4096

    def suits(self, problem: Reduction) -> bool:
        return problem.rows.count < 4 * problem.multiprocessors

    def candidates(self, problem: Reduction) -> Iterable[Config]:
        return ({"threads": 512, "unroll": 2, "per_core": each} for each in (2, 4))

    def team(self, problem: Reduction, config: Config) -> Team:
        wanted = config["per_core"] * problem.multiprocessors // problem.rows.count
        useful = ceil_div(problem.packs, config["threads"] * config["unroll"])
        return Team(config["threads"], blocks=max(min(wanted, useful), 2))


class Long(_Teamed):
    """A block for each row."""

    name, fitted = "long", _LONG
    space = {"threads": (64, 128, 256, 512, 1024), "unroll": (2, 4, 8)}

    def takes(self, problem: Reduction) -> bool:
        return problem.packs >= 128

    def allows(self, problem: Reduction, config: Config) -> bool:
        return bool(config["threads"] <= problem.packs)

    def candidates(self, problem: Reduction) -> Iterable[Config]:
        fitting = (each for each in (64, 128, 256, 512, 1024) if each <= problem.packs)
        return ({"threads": threads, "unroll": 4} for threads in fitting)

    def team(self, problem: Reduction, config: Config) -> Team:
        return Team(config["threads"])


class Short(_Teamed):
    """A warp, or a part of one, for each row. It takes any reduction."""

    name, fitted = "short", _SHORT
    space = {"lanes": (1, 2, 4, 8, 16, 32), "unroll": (2, 4, 8), "threads": (128, 256)}

    def allows(self, problem: Reduction, config: Config) -> bool:
        busy = self._lanes(problem, 32) <= config["lanes"] <= self._lanes(problem, 1)
        return bool(busy and config["unroll"] <= max(ceil_div(problem.packs, config["lanes"]), 4))

    def candidates(self, problem: Reduction) -> Iterable[Config]:
        points = product(self.space["lanes"], (2, 4))
        every = ({"lanes": lanes, "unroll": unroll, "threads": 128} for lanes, unroll in points)
        return (config for config in every if self.allows(problem, config))

    def team(self, problem: Reduction, config: Config) -> Team:
        return Team(config["lanes"], threads=config["threads"])

    @staticmethod
    def _lanes(problem: Reduction, packs_each: int) -> int:
        return min(power_of_two(ceil_div(problem.packs, packs_each)), WARP)


ONE_ROW_VARIANTS = (Split(), Long(), Short())
VARIANTS = (Outer(), *ONE_ROW_VARIANTS)
