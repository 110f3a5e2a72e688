"""A kept search as the report shows it: time against each parameter, and the rejections.

There may be thousands of plots, so the page's template draws them, and matplotlib does not.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuned_kernels.runtime.variant import Choice
from tuning_db.rows import Row, Setting
from tuning_db.searches import RIGHT, KeptSearch, Trial

# A plot's frame, in the units of its viewBox. Rejected trials lie in a strip above it.
_LEFT, _RIGHT, _TOP, _BOTTOM, _STRIP = 56, 252, 30, 130, 14
_MOST_TICKS, _MOST_REASONS, _MOST_EXAMPLES = 6, 12, 3


class Mark(NamedTuple):
    kind: str
    x: int
    y: int


class Plot(NamedTuple):
    title: str
    marks: list[Mark]
    columns: list[tuple[int, str]]
    levels: list[tuple[int, str]]


class Rejection(NamedTuple):
    """Trials that failed in the same words. `reason` is the first one's."""

    status: str
    trials: int
    reason: str
    examples: list[str]


class SearchView:
    def __init__(self, search: KeptSearch, row: Row | None) -> None:
        self.search, self._trials = search, search.trials
        self.counts = Counter(each.status for each in search.trials).most_common()
        self.winner = Choice(row.variant, dict(row.config)) if row else None
        times = [x.time_us for x in search.trials if x.time_us and x.status in RIGHT]
        self._ends = sorted({min(times), max(times)}) if times else []

    @property
    def plots(self) -> list[Plot]:
        """One for each parameter that varied, and for the variant if that did."""
        variants = list(dict.fromkeys(each.variant for each in self._trials))
        found = [self._plot("variant", self._trials, lambda each: each.variant)]
        for variant in variants:
            trials = [each for each in self._trials if each.variant == variant]
            for name in dict.fromkeys(name for each in trials for name in each.config):
                title = f"{variant}: {name}" if variants[1:] else name
                found.append(self._plot(title, trials, lambda x, n=name: x.config.get(n)))  # type: ignore[misc]
        return list(filter(None, found))

    @property
    def rejections(self) -> list[Rejection]:
        groups = defaultdict[tuple[str, str], list[Trial]](list)
        for each in self._trials:
            if each.status not in RIGHT:
                groups[each.status, re.sub(r"[\d.]+", "", each.detail)].append(each)
        commonest = sorted(groups.values(), key=len, reverse=True)
        # The commonest reason of every status is shown, however rare that status is.
        firsts = {each[0].status: each for each in reversed(commonest)}.values()
        shown = [x for n, x in enumerate(commonest) if n < _MOST_REASONS or x in firsts]
        return [
            Rejection(
                each[0].status,
                len(each),
                each[0].detail,
                [_choice(trial).label for trial in each[:_MOST_EXAMPLES]],
            )
            for each in shown
        ]

    def _plot(
        self, title: str, trials: Sequence[Trial], value_of: Callable[[Trial], Setting]
    ) -> Plot | None:
        values = sorted({repr(x): x for x in map(value_of, trials)}.values(), key=_rank)
        if len(values) < 2:
            return None
        step = (_RIGHT - _LEFT) / len(values)
        places = {repr(x): round(_LEFT + step * (n + 0.5)) for n, x in enumerate(values)}
        # Trials that fall on one point are drawn once, which bounds the size of the page.
        marks = {self._mark(each, places[repr(value_of(each))]) for each in trials}
        labelled = values[:: math.ceil(len(values) / _MOST_TICKS)]
        return Plot(
            title,
            sorted(marks),
            [(places[repr(each)], _short(each, int(45 / len(labelled)))) for each in labelled],
            [(self._height(each), f"{each:,.{int(each < 100)}f}") for each in self._ends],
        )

    def _mark(self, trial: Trial, x: int) -> Mark:
        if trial.status not in RIGHT or trial.time_us is None:
            return Mark("rejected", x, _STRIP)
        kind = "winner" if _choice(trial) == self.winner else trial.status
        return Mark(kind, x, self._height(trial.time_us))

    def _height(self, time_us: float) -> int:
        least, most = math.log(self._ends[0]), math.log(self._ends[-1])
        share = (math.log(time_us) - least) / (most - least) if most > least else 0
        return round(_BOTTOM - 6 - share * (_BOTTOM - _TOP - 12))


def _choice(trial: Trial) -> Choice:
    return Choice(trial.variant, dict(trial.config))


def _rank(value: Setting) -> tuple[bool, float, str]:
    """Numbers in their order, and then the rest."""
    return (False, value, repr(value)) if isinstance(value, int | float) else (True, 0, str(value))


def _short(value: Setting, most: int) -> str:
    text = str(value)
    return text if len(text) <= most else f"{text[: most - 1]}…"
