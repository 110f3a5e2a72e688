"""Where a row stays while its statistics are found. These variants serve any `RowProblem`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from tuned_kernels.reduce.team import Team
from tuned_kernels.rows.problem import Geometry, RowProblem
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import ceil_div, power_of_two, power_of_two_within
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.sources import WARP, Launch
from tuned_kernels.runtime.variant import Config, Variant

# A block of 1,024 threads has 64 registers for each, of which half can hold the row.
_REGISTERS_IN_A_FULL_BLOCK = 32
_KEPT = ("computed", "stored")
_RESIDENT_THREADS = 1024  # In a multiprocessor, with 64 registers each.
_WORDS, _USUAL_WORDS = (1, 2, 3, 4, 6, 8), 4
_LEAST_LANES = 4  # Fewer use too little of a line of memory at each access.
_MOST_PACKS_AT_USUAL_WORDS = 1536  # A larger block leaves room for too few others.
_MOST_PACKS_FOR_A_LONE_BLOCK = 2048  # A cluster ends a longer row sooner.


def _spread(problem: RowProblem) -> int:
    """Where neighbours in memory are in different rows, neighbouring threads should be too.

    Rows that are few give that up unless they are short, as most of the GPU would have no block.
    """
    rows = problem.rows
    if not rows.is_outer:
        return 1
    filling = rows.count // problem.multiprocessors if rows.width > 2 * WARP else WARP
    return min(power_of_two(min(rows.across[0].size, filling)), WARP)


def _items(problem: RowProblem, words: int) -> int:
    return words * WIDEST_ACCESS // (problem.pack * problem.element_bytes)


def words_in_one_wave(problem: RowProblem) -> int | None:
    """A small call waits for its slowest thread, so each gets as little as lets all be resident."""
    threads = _RESIDENT_THREADS * problem.multiprocessors
    needed = ceil_div(problem.rows.count * problem.packs, threads)
    return next((words for words in (1, 2) if _items(problem, words) >= needed), None)


def _ranked_words(problem: RowProblem, fixed_cost: float) -> list[int]:
    """The best first. Each thread of a team, used or not, costs its words and a `fixed_cost`."""
    if least := words_in_one_wave(problem):
        return [words for words in _WORDS if words >= least]
    if problem.copies > 1 and not problem.recomputes:
        return [2, 3, 4, 8, 1]

    def cost(words: int) -> tuple[bool, float]:
        lanes = max(ceil_div(problem.packs, _items(problem, words)), problem.least_lanes)
        span = Team(lanes, _spread(problem)).span
        is_scattered = span < min(problem.packs, _LEAST_LANES, 2 * problem.pack)
        return is_scattered, span * (words + fixed_cost)

    return [*sorted(range(_USUAL_WORDS, 0, -1), key=cost), 8]


def _is_better_shared(problem: RowProblem) -> bool:
    """Whether the rows are long, and too few to give each multiprocessor a block."""
    are_few = 2 * problem.rows.count <= problem.multiprocessors
    is_long = problem.packs > _MOST_PACKS_FOR_A_LONE_BLOCK
    return are_few and is_long and bool(words_in_one_wave(problem))


def _usual(problem: RowProblem, words: int, **others: int) -> Config:
    """Instructions are scarcer than registers, until a thread holds very much."""
    is_narrow = problem.pack > 1 and problem.anchor.dtype.itemsize < problem.computed.itemsize
    return {
        "words": words,
        **others,
        "kept": _KEPT[words > 4 or problem.copies > 1 or not is_narrow],
    }


def _most_blocks(problem: RowProblem) -> int:
    return problem.card.max_cluster if problem.can_cluster and _spread(problem) == 1 else 1


class _OnRows(Variant[RowProblem]):
    def __init__(self, source: Path) -> None:
        vars(self).update(source=source)

    @abstractmethod
    def geometry(self, problem: RowProblem, config: Config) -> Geometry: ...

    def scratch(self, problem: RowProblem, config: Config) -> Sequence[int]:
        return problem.scratch(self.geometry(problem, config))

    def launches(self, problem: RowProblem, config: Config) -> list[Launch]:
        return problem.launches(self.geometry(problem, config))


class _Held(_OnRows):
    """The row is read once, into registers. Each thread holds `words` times 16 bytes of it."""

    @abstractmethod
    def team(self, problem: RowProblem, config: Config, lanes: int) -> Team:
        """The geometry for a row that needs `lanes` threads."""

    @abstractmethod
    def preferred(self, problem: RowProblem) -> list[Config]:
        """Defaults, of which the first that is allowed counts."""

    def takes(self, problem: RowProblem) -> bool:
        return any(self.allows(problem, config) for config in self.preferred(problem))

    def default(self, problem: RowProblem) -> Config:
        return next(config for config in self.preferred(problem) if self.allows(problem, config))

    def allows(self, problem: RowProblem, config: Config) -> bool:
        if config["kept"] == "computed" and _usual(problem, 1)["kept"] != "computed":
            return False  # It would save no conversions.
        is_unrollable = (
            _items(problem, config["words"]) <= 32 and self._registers(problem, config) <= 64
        )
        return is_unrollable and self._team(problem, config).span <= self._most(problem, config)

    def geometry(self, problem: RowProblem, config: Config) -> Geometry:
        items, most = _items(problem, config["words"]), self._most(problem, config)
        return Geometry(self._team(problem, config), items, most, config["kept"])

    def _team(self, problem: RowProblem, config: Config) -> Team:
        lanes = ceil_div(problem.packs, _items(problem, config["words"]))
        return self.team(problem, config, max(lanes, problem.least_lanes))

    def _registers(self, problem: RowProblem, config: Config) -> int:
        """A value that is alone in its pack has a register to itself."""
        is_wide = config["kept"] == "computed" or problem.pack == 1
        size = problem.computed.itemsize if is_wide else problem.element_bytes
        return problem.copies * _items(problem, config["words"]) * problem.pack * size // 4

    def _most(self, problem: RowProblem, config: Config) -> int:
        """The most threads in a block."""
        return 1024 if self._registers(problem, config) <= _REGISTERS_IN_A_FULL_BLOCK else 512


class Warp(_Held):
    """A warp, or a part of one, holds a row, and no barrier is needed."""

    name = "warp"
    space = {"words": _WORDS, "threads": (64, 128), "kept": _KEPT}

    def preferred(self, problem: RowProblem) -> list[Config]:
        if problem.packs > WARP * _items(problem, _USUAL_WORDS):
            return []
        threads = 128 if problem.packs < 8 else 64
        ranked = (words for words in _ranked_words(problem, 1) if words <= _USUAL_WORDS)
        return [_usual(problem, words, threads=threads) for words in ranked]

    def suits(self, problem: RowProblem) -> bool:
        least = words_in_one_wave(problem)
        # A second word costs a thread less than a barrier does, unless it is read singly.
        return not least or self.default(problem)["words"] <= (2 if problem.pack > 1 else least)

    def allows(self, problem: RowProblem, config: Config) -> bool:
        fits = self._team(problem, config).span <= WARP
        return fits and super().allows(problem, config)

    def team(self, problem: RowProblem, config: Config, lanes: int) -> Team:
        return Team(lanes, _spread(problem), threads=config["threads"])


class Block(_Held):
    name = "block"
    space = {"words": _WORDS, "kept": _KEPT}

    def preferred(self, problem: RowProblem) -> list[Config]:
        order = _ranked_words(problem, 2)
        is_long = problem.packs > _MOST_PACKS_AT_USUAL_WORDS and problem.copies == 1
        if is_long and not words_in_one_wave(problem):
            order.insert(0, 8)
        return [_usual(problem, words) for words in (*order, 1)]

    def suits(self, problem: RowProblem) -> bool:
        """It takes several blocks in a multiprocessor to overlap loads with stores."""
        is_small = self._team(problem, self.default(problem)).span <= 512
        will_do = not _is_better_shared(problem) if words_in_one_wave(problem) else is_small
        return will_do or not Cluster(self.source).takes(problem)

    def allows(self, problem: RowProblem, config: Config) -> bool:
        return self._team(problem, config).span > WARP and super().allows(problem, config)

    def team(self, problem: RowProblem, config: Config, lanes: int) -> Team:
        fitting = power_of_two_within(max(self._most(problem, config) // lanes, 8))
        return Team(lanes, min(_spread(problem), fitting))


class Cluster(_Held):
    """Several blocks hold a row, and pass their statistics through shared memory."""

    name = "cluster"
    space = {"words": (1, 2, 4, 6, 8, 12, 16), "blocks": (2, 4, 8), "kept": _KEPT}

    def supports(self, card: Card) -> bool:
        return card.max_cluster > 1

    def preferred(self, problem: RowProblem) -> list[Config]:
        blocks = min(max(power_of_two(problem.copies * problem.packs // 1024), 2), 8)
        order = (4, 8) if problem.copies > 1 else (8, 4, 16)
        usual = [_usual(problem, words, blocks=blocks) for words in order]
        if not _is_better_shared(problem):
            return usual
        few = (words for words in (1, 2, 4) if _items(problem, words) > 1)
        spread_out = (_usual(problem, words, blocks=n) for words in few for n in (8, 4))
        return [*(x for x in spread_out if self._team(problem, x).span <= 512), *usual]

    def allows(self, problem: RowProblem, config: Config) -> bool:
        exists = config["blocks"] <= _most_blocks(problem)
        is_worth_it = self._team(problem, config).span >= 128
        return exists and is_worth_it and super().allows(problem, config)

    def team(self, problem: RowProblem, config: Config, lanes: int) -> Team:
        return Team(ceil_div(lanes, config["blocks"]), blocks=config["blocks"])


class Streamed(_OnRows):
    """Reads the row again for each statistic, so any width will do."""

    name = "streamed"
    space = {"threads": (256, 1024), "blocks": (1, 8)}

    def allows(self, problem: RowProblem, config: Config) -> bool:
        return bool(config["blocks"] <= (_most_blocks(problem) if problem.packs >= 8 * 1024 else 1))

    def default(self, problem: RowProblem) -> Config:
        """Fewer rows in flight are likelier to be in L2 when they are read again."""
        clustered = {"threads": 1024, "blocks": 8}
        if self.allows(problem, clustered):
            return clustered
        return {"threads": 1024 if problem.packs >= 1024 else 256, "blocks": 1}

    def geometry(self, problem: RowProblem, config: Config) -> Geometry:
        items, spread = 4 // problem.copies, _spread(problem)
        lanes = min(config["threads"] // spread, ceil_div(problem.packs, items))
        lanes = max(lanes, problem.least_lanes)
        return Geometry(Team(lanes, spread, config["blocks"]), items, 1024, "in_memory")


def variants_in(source: Path) -> list[Variant[RowProblem]]:
    return [kind(source) for kind in (Warp, Block, Cluster, Streamed)]
