"""Where a row stays while its statistics are found. Softmax and the norms have these variants."""

from __future__ import annotations

from abc import abstractmethod

from tuned_kernels.reduce.team import WARP, Team, power_of_two
from tuned_kernels.rows.problem import SOURCE, Normalisation
from tuned_kernels.runtime.backend import Backend, backend_for
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, Variant

# A block of 1,024 threads has 64 registers for each, of which half can hold values.
_REGISTERS_IN_A_FULL_BLOCK = 32


def _backend(problem: Normalisation) -> Backend:
    return backend_for(problem.output.device)


def _spread(problem: Normalisation) -> int:
    """Where neighbours in memory are in different rows, neighbouring threads must be too."""
    rows = problem.rows
    return min(power_of_two(rows.across[0].size), WARP) if rows.is_outer else 1


class _Held(Variant[Normalisation]):
    """The row is read once, into registers. Each thread holds `words` times 16 bytes of it."""

    source = SOURCE

    @abstractmethod
    def team(self, problem: Normalisation, config: Config, lanes: int) -> Team:
        """The geometry for a row that needs `lanes` threads."""

    @abstractmethod
    def preferred(self, problem: Normalisation) -> list[Config]:
        """Defaults, of which the first that is allowed counts."""

    def takes(self, problem: Normalisation) -> bool:
        return any(self.allows(problem, config) for config in self.preferred(problem))

    def default(self, problem: Normalisation) -> Config:
        return next(config for config in self.preferred(problem) if self.allows(problem, config))

    def allows(self, problem: Normalisation, config: Config) -> bool:
        is_unrollable = self._items(problem, config) <= 32
        return is_unrollable and self._team(problem, config).span <= self._most(problem, config)

    def launches(self, problem: Normalisation, config: Config) -> list[Launch]:
        items, most = self._items(problem, config), self._most(problem, config)
        return [
            problem.launch(self._team(problem, config), items, most, held=True, lean=config["lean"])
        ]

    def _team(self, problem: Normalisation, config: Config) -> Team:
        return self.team(problem, config, ceil_div(problem.packs, self._items(problem, config)))

    @staticmethod
    def _items(problem: Normalisation, config: Config) -> int:
        return config["words"] * WIDEST_ACCESS // (problem.pack * problem.output.dtype.itemsize)

    def _most(self, problem: Normalisation, config: Config) -> int:
        """The most threads in a block."""
        registers = self._items(problem, config) * problem.pack * problem.computed.itemsize // 4
        return 1024 if registers <= _REGISTERS_IN_A_FULL_BLOCK else 512


class Warp(_Held):
    """A warp, or a part of one, holds a row, and no barrier is needed."""

    name = "warp"
    space = {"words": (1, 2, 3, 4, 6, 8), "threads": (64, 128, 256), "lean": (True, False)}

    def preferred(self, problem: Normalisation) -> list[Config]:
        return [{"lean": True, "words": words, "threads": 128} for words in (2, 3, 4)]

    def allows(self, problem: Normalisation, config: Config) -> bool:
        fits = self._team(problem, config).span <= WARP
        return fits and super().allows(problem, config)

    def team(self, problem: Normalisation, config: Config, lanes: int) -> Team:
        return Team(lanes, _spread(problem), threads=config["threads"])


class Block(_Held):
    name = "block"
    space = {"words": (1, 2, 3, 4, 6, 8), "lean": (True, False)}

    def preferred(self, problem: Normalisation) -> list[Config]:
        return [{"lean": True, "words": words} for words in (4, 8, 2, 1)]

    def suits(self, problem: Normalisation) -> bool:
        """A block that fills a multiprocessor cannot overlap its loads with another's stores."""
        is_small = self._team(problem, self.default(problem)).span <= 512
        return is_small or not _CLUSTER.takes(problem)

    def allows(self, problem: Normalisation, config: Config) -> bool:
        return self._team(problem, config).span > WARP and super().allows(problem, config)

    def team(self, problem: Normalisation, config: Config, lanes: int) -> Team:
        fitting = power_of_two(self._most(problem, config) // lanes + 1) // 2
        return Team(lanes, min(_spread(problem), max(fitting, 8)))


class Cluster(_Held):
    """Several blocks hold a row, and pass their statistics through shared memory."""

    name = "cluster"
    space = {"words": (2, 3, 4, 6, 8), "blocks": (2, 4, 8), "lean": (True, False)}

    def preferred(self, problem: Normalisation) -> list[Config]:
        blocks = min(max(power_of_two(problem.packs // 1024), 2), 8)
        return [{"lean": True, "words": words, "blocks": blocks} for words in (4, 8)]

    def allows(self, problem: Normalisation, config: Config) -> bool:
        exists = config["blocks"] <= _backend(problem).max_cluster and not problem.rows.is_outer
        is_worth_it = self._team(problem, config).span >= 128
        return exists and is_worth_it and super().allows(problem, config)

    def team(self, problem: Normalisation, config: Config, lanes: int) -> Team:
        return Team(ceil_div(lanes, config["blocks"]), blocks=config["blocks"])


class Streamed(Variant[Normalisation]):
    """Reads the row again for each statistic, so any width will do."""

    name = "streamed"
    source = SOURCE
    space = {"threads": (256, 1024), "blocks": (1, 8)}

    def allows(self, problem: Normalisation, config: Config) -> bool:
        is_long = problem.packs >= 8 * 1024 and not problem.rows.is_outer
        return bool(config["blocks"] <= (_backend(problem).max_cluster if is_long else 1))

    def default(self, problem: Normalisation) -> Config:
        """Fewer rows in flight are likelier to be in L2 when they are read again."""
        clustered = {"threads": 1024, "blocks": 8}
        if self.allows(problem, clustered):
            return clustered
        return {"threads": 1024 if problem.packs >= 1024 else 256, "blocks": 1}

    def launches(self, problem: Normalisation, config: Config) -> list[Launch]:
        items, spread = 2 if problem.pack > 1 else 4, _spread(problem)
        lanes = min(config["threads"] // spread, ceil_div(problem.packs, items))
        return [problem.launch(Team(lanes, spread, config["blocks"]), items, 1024, held=False)]


_CLUSTER = Cluster()
VARIANTS = (Warp(), Block(), _CLUSTER, Streamed())
