"""Reducing a failing case to a small one, and finding which of its features matter."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from conformance.draw import Case
from conformance.engine.runner import Outcome
from conformance.engine.subject import Drawn, Subject

_SHRINKING_SECONDS, _EXPLAINING_SECONDS = 8.0, 4.0
_SMALL_SIZES = (1, 2, 3, 4, 8)
_ROUND_SIZES = (4, 8, 64, 1024)


class Shrunk(NamedTuple):
    drawn: Drawn
    outcome: Outcome
    contrasts: list[str]
    causes: Case  # The features that matter.


class Shrinker:
    def __init__(
        self, subject: Subject, run_case: Callable[[Case], Outcome], case: Case, outcome: Outcome
    ) -> None:
        self._subject, self._run_case, self._outcome = subject, run_case, outcome
        forced = {"forced": tuple(outcome.forced)} if outcome.forced else {}
        self._drawn = subject.draw({**case, **forced})
        self._tried: dict[str, Outcome] = {repr(self._drawn.case): outcome}
        self._deadline = 0.0
        self._causes: Case = {}
        # Nothing more can run in a poisoned context, and each hang would cost a whole timeout.
        self.is_stopped = outcome.fatal or outcome.kind == "hang"
        self._is_huge = "huge" in case

    def as_it_is(self) -> Shrunk:
        return Shrunk(self._drawn, self._outcome, [], {})

    def shrunk(self) -> Shrunk:
        patience = 0.25 if self._outcome.raised else 1  # An exception says much for itself.
        self._deadline = time.monotonic() + patience * _SHRINKING_SECONDS
        before = None
        while before != self._drawn.case:
            before = self._drawn.case
            for name in list(self._drawn.draw.options):
                self._simplify(name)
            for name in list(self._drawn.draw.least_sizes):
                self._reduce(name)
        self._move_to_the_failing_seed()
        self._deadline = time.monotonic() + patience * _EXPLAINING_SECONDS
        contrasts = list(self._contrasts())
        return Shrunk(self._drawn, self._outcome, contrasts, self._causes)

    def _move_to_the_failing_seed(self) -> None:
        """Unless the fault needs an earlier call, the case's own values should be the bad ones."""
        if self._outcome.is_of_next_seed and not (self.is_stopped or self._is_huge):
            case = {**self._drawn.case, "seed": self._drawn.case.get("seed", 0) + 1}
            outcome = self._run_case(case)
            self.is_stopped = outcome.fatal
            if outcome.status == "failed" and not outcome.is_of_next_seed:
                self._drawn, self._outcome = self._subject.draw(case), outcome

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
        drawn, outcome = self._try({name: label})
        if outcome.status != "failed" or outcome.kind != self._outcome.kind:
            return False
        if outcome.raised and outcome.symptom != self._outcome.symptom:
            return False
        self._drawn, self._outcome = drawn, outcome
        return True

    def _try(self, changes: Case) -> tuple[Drawn, Outcome]:
        drawn = self._subject.draw({**self._drawn.case, **changes})
        key = repr(drawn.case)
        if key not in self._tried:
            if self.is_stopped or self._is_huge or time.monotonic() > self._deadline:
                return drawn, Outcome("declined")
            self._tried[key] = outcome = self._run_case(drawn.case)
            self.is_stopped = outcome.fatal or outcome.kind == "hang"
        return drawn, self._tried[key]

    def _contrasts(self) -> Iterator[str]:
        draw, own = self._drawn.draw, self._drawn.case.get("seed", 0)
        seeds = [own]
        # Where it takes unlucky values, any change of shape draws others and seems to matter.
        if needs_luck := any(self._passes({"seed": own + step}) for step in (1, 2)):
            seeds = [seed for seed in range(own, own + 8) if not self._passes({"seed": seed})]
        for name, label in draw.case.items():
            is_shape = name in draw.least_sizes or name == "rank"
            if is_shape and needs_luck and len(seeds) < 3:
                continue
            for other in self._rivals(name, label):
                if all(self._passes({name: other, "seed": seed}) for seed in seeds):
                    self._causes[name] = label
                    yield _contrast(name, other, label, is_size=name in draw.least_sizes)
                    break
        if needs_luck:
            yield "passes with some other values of the same kind"

    def _rivals(self, name: str, label: Any) -> Sequence[Any]:
        """The simplest option, the size just below, or for a width of one, some round sizes."""
        draw = self._drawn.draw
        if name not in draw.least_sizes:
            return draw.options[name][:1]
        if label > draw.least_sizes[name]:
            return [label - 1]
        return _ROUND_SIZES if name == next(iter(draw.least_sizes)) else ()

    def _passes(self, changes: Case) -> bool:
        return self._try(changes)[1].status == "passed"


def _contrast(name: str, simplest: object, failing: object, *, is_size: bool) -> str:
    if is_size:
        return f"passes at {name} {simplest}, fails at {failing}"
    if name == "layout":
        return f"passes when {simplest}"
    if name == "dtype":
        return f"passes in {simplest}"
    return f"passes when {name} is {simplest}, fails when it is {failing}"
