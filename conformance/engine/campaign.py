"""Running a subject's groups of cases, and turning the first fault into a `Failure`."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Protocol

import torch

from conformance.draw import Case, Pairwise
from conformance.engine.groups import Group, groups, variants_of
from conformance.engine.narrowing import Narrowing
from conformance.engine.report import Failure, Report, explain
from conformance.engine.runner import Outcome
from conformance.engine.shrink import Shrinker
from conformance.engine.subject import Subject
from conformance.layouts import NEAR_LAYOUTS

# However little a kernel accepts, `check` tries to reach this many cases.
_ENOUGH_CASES = 250
_GUESSES_PER_GROUP, _GUESSES_IN_ALL = 20, 1500
_CASES_PER_BATCH = 40


class RunsCases(Protocol):
    """A `CaseRunner`, here or in a worker."""

    def back_end(self) -> str: ...

    def run_case(self, case: Case) -> Outcome: ...

    def prepare(self, cases: Sequence[Case]) -> None: ...

    def runnable_variants(self) -> set[tuple[str, str]]: ...

    def first_variants(self, case: Case) -> set[tuple[str, str]]: ...


class Campaign:
    """A group's cases depend on the seed alone, and not on which other groups were run."""

    def __init__(
        self,
        subject: Subject,
        runner: RunsCases,
        device: torch.device,
        *,
        depth: str,
        seed: int,
        every_variant: bool,
        shrink: bool = True,
        selected: Collection[str] | None = None,
        on_failure: Callable[[Case, Outcome], None] | None = None,
    ) -> None:
        """If only some groups will run, their ids are `selected`.

        With `on_failure`, a wrong case is handed to that, and the run goes on.
        """
        self._on_failure = on_failure
        self._shrinks, self._selected = shrink, selected
        self.subject, self.runner, self._device, self._seed = subject, runner, device, seed
        self.groups = groups(subject, depth, every_variant=every_variant)
        self._prepared: set[str] = set()

    @cached_property
    def cases(self) -> dict[str, list[Case]]:
        """The pinned groups' cases. They are drawn together so that pairs are spread over them."""
        pick = Pairwise(f"{self._seed} {self.subject.spec.name}")
        return {
            group.id: self._draw(group, group.count, pick) for group in self.groups if group.pins
        }

    def with_runner(self, runner: RunsCases) -> Campaign:
        """The same cases, for another runner."""
        _ = self.cases
        twin = copy.copy(self)
        twin.runner, twin._prepared = runner, set()
        return twin

    def run(self, group: Group, report: Report) -> None:
        """Counts the group's cases in `report`. Raises `Failure` at the first that is wrong."""
        if group.pins:
            self._prepare_from(group)
            self._run_cases(group, self.cases[group.id], report, _GUESSES_PER_GROUP)
            return
        if group.sort == "variants":
            self._run_each_variant(group, Pairwise(f"{self._seed} {group.id}"), report)
            return
        self.top_up(group, report)
        if not report.checked:
            raise Failure(
                f"{self.subject.name} was not checked: {report}\nIf it takes one size alone, give "
                'reference= with a pattern that fixes it, such as shapes="m 1000".',
                report=report,
            )

    def top_up(
        self, group: Group, report: Report, shares: int = 1, accepted: Sequence[Case] = ()
    ) -> None:
        """The "accepted" group, or one of so many equal `shares` of it, each with an id of its own.

        Declined cases may also be moved towards those that other groups have seen `accepted`.
        """
        cases = self.top_up_cases(group, report, shares)
        self.runner.prepare(cases)
        self._run_cases(group, cases, report, _GUESSES_IN_ALL // shares, accepted)

    def top_up_cases(self, group: Group, report: Report, shares: int = 1) -> list[Case]:
        count = -(-max(group.count, _ENOUGH_CASES - report.checked) // shares)
        return self._draw(group, count, Pairwise(f"{self._seed} {group.id}"))

    def try_case(self, case: Case, report: Report, *, shrink: bool = True) -> bool:
        """Whether the kernel took the case."""
        outcome = self.runner.run_case(case)
        if outcome.status == "failed" and self._on_failure:
            self._on_failure(case, outcome)
            return True
        if outcome.status == "failed":
            shrinker = Shrinker(self.subject, self.runner.run_case, case, outcome)
            finding = shrinker.shrunk() if shrink and self._shrinks else shrinker.as_it_is()
            raise Failure.of([explain(self.subject, finding, self._device)])
        report.count(case, outcome)
        return outcome.status == "passed"

    def _prepare_from(self, first: Group) -> None:
        """Compiles for the groups that follow as well, as a large batch is far cheaper."""
        if first.id in self._prepared or first.sort != "layout":
            return
        batch: list[Case] = []
        for group in self.groups[self.groups.index(first) :]:
            will_run = self._selected is None or group.id in self._selected
            if group.sort == "layout" and will_run and len(batch) < _CASES_PER_BATCH:
                batch += self.cases[group.id]
                self._prepared.add(group.id)
        self.runner.prepare(batch)

    def _draw(self, group: Group, count: int, pick: Pairwise, start: int = 0) -> list[Case]:
        cases = []
        for number in range(start, start + count):
            seed = zlib.crc32(f"{self._seed} {group.id} {number}".encode()) % 1_000_000
            given = {"layout": NEAR_LAYOUTS[seed % len(NEAR_LAYOUTS)], **group.pins, "seed": seed}
            cases.append(self.subject.draw(given, pick).case)
        return cases

    def _run_cases(
        self,
        group: Group,
        cases: Sequence[Case],
        report: Report,
        guesses: int,
        known: Sequence[Case] = (),
    ) -> None:
        narrowing = Narrowing(self.subject, f"{self._seed} {group.id}")

        def first_taken(candidates: Iterable[Case], *, drawn: bool = False) -> Case | None:
            for case in candidates:
                declined = report.declined.copy()
                taken = self.try_case(case, report)
                narrowing.learn(case, accepted=taken)
                if taken:
                    return case
                if not drawn:
                    report.declined = declined  # A search's dead ends would swamp the count.
            return None

        accepted = list(known)
        declined: list[Case] = []
        for case in cases:
            (accepted if first_taken([case], drawn=True) else declined).append(case)
        if group.sort == "gradient" and self.subject.is_ours and not accepted:
            # Some forms of an op have no gradient, and a few cases may all be of those.
            pick = Pairwise(f"{self._seed} {group.id}")
            first_taken(self._draw(group, guesses, pick, start=len(cases)))
        takes_all = self.subject.is_ours and not self.subject.only
        if not declined or group.sort in ("invalid", "huge") or takes_all:
            return
        if not accepted and (guess := first_taken(narrowing.guesses(group.pins, guesses))):
            accepted.append(guess)
        for number, case in enumerate(declined if accepted else ()):
            if repaired := first_taken(narrowing.repairs(case, accepted[number % len(accepted)])):
                accepted.append(repaired)

    def _run_each_variant(self, group: Group, pick: Pairwise, report: Report) -> None:
        name, runnable = self.subject.spec.name, self.runner.runnable_variants()
        report.unrunnable = variants_of(name) - runnable
        for number in range(group.count):
            missing = runnable - report.variants
            if not missing:
                return
            (case,) = self._draw(group, 1, pick, start=number)
            # A helper op that is called second can only be found by running the first.
            if any(op != name for op, _ in missing) or missing & self.runner.first_variants(case):
                self.try_case(case, report)
        if missing := runnable - report.variants:
            listed = ", ".join(f"{variant} of {op}" for op, variant in sorted(missing))
            raise Failure(f"{name}: none of {group.count} cases runs the variant {listed}")
