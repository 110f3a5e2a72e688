"""Reducing a failing case to a small one, and finding which of its features matter."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from conformance.draw import Case
from conformance.examine import Outcome
from conformance.subject import Drawn, Subject

_SHRINKING_SECONDS, _EXPLAINING_SECONDS = 8.0, 4.0
_SMALL_SIZES = (1, 2, 3, 4, 8)
_ROUND_SIZES = (4, 8, 64, 1024)


class Finding(NamedTuple):
    drawn: Drawn
    outcome: Outcome
    contrasts: list[str]


class Shrinker:
    def __init__(
        self, subject: Subject, examine: Callable[[Case], Outcome], case: Case, outcome: Outcome
    ) -> None:
        self._subject, self._examine, self._outcome = subject, examine, outcome
        forced = {"forced": tuple(outcome.forced)} if outcome.forced else {}
        self._drawn = subject.draw({**case, **forced})
        self._tried: dict[str, Outcome] = {repr(self._drawn.case): outcome}
        self._deadline = 0.0
        # Nothing more can run in a poisoned context, and each hang would cost a whole timeout.
        self._stopped = outcome.fatal or outcome.kind == "hang" or "huge" in case

    def as_it_is(self) -> Finding:
        return Finding(self._drawn, self._outcome, [])

    def shrunk(self) -> Finding:
        self._deadline = time.monotonic() + _SHRINKING_SECONDS
        before = None
        while before != self._drawn.case:
            before = self._drawn.case
            for name in list(self._drawn.draw.options):
                self._simplify(name)
            for name in list(self._drawn.draw.least_sizes):
                self._reduce(name)
        self._deadline = time.monotonic() + _EXPLAINING_SECONDS
        return Finding(self._drawn, self._outcome, list(self._contrasts()))

    def _simplify(self, name: str) -> None:
        draw = self._drawn.draw
        if name in draw.options and name not in draw.least_sizes:
            self._adopt(name, draw.options[name][0])

    def _reduce(self, name: str) -> None:
        """Tries the smallest sizes, and then bisects to a size whose predecessor does not fail."""
        if name not in self._drawn.draw.least_sizes:
            return
        passing = self._drawn.draw.least_sizes[name] - 1
        for size in _SMALL_SIZES:
            if passing < size < self._drawn.case[name]:
                if self._adopt(name, size):
                    break
                passing = size
        while passing + 1 < (failing := self._drawn.case.get(name, 0)):
            middle = (passing + failing) // 2
            if not self._adopt(name, middle) or self._drawn.case.get(name) == failing:
                passing = middle

    def _adopt(self, name: str, label: Any) -> bool:
        """Keeps a change if the case still fails in the same way."""
        drawn, outcome = self._try(name, label)
        if outcome.status != "failed" or outcome.kind != self._outcome.kind:
            return False
        self._drawn, self._outcome = drawn, outcome
        return True

    def _try(self, name: str, label: Any) -> tuple[Drawn, Outcome]:
        drawn = self._subject.draw({**self._drawn.case, name: label})
        key = repr(drawn.case)
        if key not in self._tried:
            if self._stopped or time.monotonic() > self._deadline:
                return drawn, Outcome("declined")
            self._tried[key] = outcome = self._examine(drawn.case)
            self._stopped = outcome.fatal or outcome.kind == "hang"
        return drawn, self._tried[key]

    def _contrasts(self) -> Iterator[str]:
        draw, seed = self._drawn.draw, self._drawn.case.get("seed", 0)
        # Where it takes unlucky values, any change of shape draws others and seems to matter.
        needs_luck = any(self._passes("seed", seed + step) for step in (1, 2, 3))
        for name, label in draw.case.items():
            if name in draw.least_sizes:
                if not needs_luck and (passing := self._passing_size(name, label)) is not None:
                    yield f"passes at {name} {passing}, fails at {label}"
            elif not (needs_luck and name == "rank") and self._passes(name, draw.options[name][0]):
                yield _passes_when(name, draw.options[name][0], label)
        if needs_luck:
            yield "passes with some other values of the same kind"

    def _passing_size(self, name: str, size: int) -> int | None:
        """The size just below, or for a width that fails at its smallest, a round one."""
        least_sizes = self._drawn.draw.least_sizes
        if size > least_sizes[name]:
            candidates: tuple[int, ...] = (size - 1,)
        else:
            candidates = _ROUND_SIZES if name == next(iter(least_sizes)) else ()
        return next((each for each in candidates if self._passes(name, each)), None)

    def _passes(self, name: str, label: Any) -> bool:
        return self._try(name, label)[1].status == "passed"


def _passes_when(name: str, simplest: object, failing: object) -> str:
    if name == "layout":
        return f"passes when {simplest}"
    if name == "dtype":
        return f"passes in {simplest}"
    return f"passes when {name} is {simplest}, fails when it is {failing}"
