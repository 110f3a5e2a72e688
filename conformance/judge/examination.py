"""The stages of judging one solution. They run in its own process, which any of them may end."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from conformance.comparison import Wrong
from conformance.engine import devices, triton_launches
from conformance.engine.trial import BadSpec
from conformance.engine.worker import untimed
from conformance.judge import blame, launches, speed
from conformance.judge.cases import Case, Cases
from conformance.judge.cheating.authorship import NO_KERNEL, Authorship
from conformance.judge.cheating.sample import Sample
from conformance.judge.cheating.tampering import TamperCheck
from conformance.judge.elsewhere import Elsewhere
from conformance.judge.formats.opening import opened
from conformance.judge.models import Models, running_on
from conformance.judge.problem import Problem, Sizes
from conformance.judge.results import TOO_LARGE, Finding, Result, Settings, Stop, Task
from conformance.judge.sizes import META, SMALL, Cost, Sizing
from conformance.judge.switches import Switches
from conformance.judge.tolerance import Tolerance, degeneracy

# A harness warms up for fewer calls than this before it times.
_WARM_CALLS = 12


class Examination:
    """Each stage adds to `result`. The problem is judged at sizes that are within `budget`."""

    def __init__(self, task: Task, settings: Settings, budget: Cost, folder: Path) -> None:
        self._task, self._settings, self._budget, self._folder = task, settings, budget, folder
        self._device = torch.device("cuda", 0) if settings.device == "cuda" else torch.device("cpu")
        self._tolerance, self._switches = Tolerance(self._device), Switches.now()
        self.result = Result(str(task.problem), str(task.solution))
        self.result.device = devices.describe(self._device, ours=False)
        self._has_loaded = False
        self._tamper_check: TamperCheck | None = None
        self._cases: Cases
        self._trained: Cases

    def plan(self) -> None:
        """Nothing of the solution's runs."""
        with self._blaming_the_problem():
            problems, self._solution = opened(self._task, self._folder)
            sized = [(each, Sizing(each)) for each in problems]
        self._workloads = sorted(sized, key=lambda each: sum(each[1].cost(each[1].own)))
        self._problem, self._sizing = self._workloads[0]
        self._sizes = self._sizing.within(self._budget, self._sizing.own)
        self.result.reduced = self._sizing.changes(self._sizes)
        self.result.notes += self._problem.notes
        self._sample = Sample(self._problem, self._sizing.within(SMALL, self._sizes))
        self._tamper_check = TamperCheck(self._solution.exposed(), self._sample)

    def load(self) -> None:
        interpreted = triton_launches.for_checking(self._device)
        with self._blaming_the_solution(), running_on(self._device), interpreted:
            self._solution.load()
        self._has_loaded = True

    def check_own_inputs(self) -> None:
        authorship = self._begin_at_the_workload()
        if authorship.has_no_kernel and (larger := self._other_workloads()):
            # A solution may leave its smallest workloads to torch.
            self._note_the_fallback(self._problem)
            self._problem, self._sizing = larger[-1]
            self._sizes = self._sizing.own
            authorship = self._begin_at_the_workload()
        self.result.own_share = authorship.own_share
        with self._blaming_the_problem():
            second = self._trained.expected(self._cases.drawn(self._sizes, seed=3))
            self.result.notes += filter(None, [degeneracy(authorship.expected, second)])
        if finding := authorship.finding():
            # At other sizes than its own, an honest solution may fall back on torch, or do nothing.
            is_sure = finding.kind != NO_KERNEL or (
                authorship.has_launched and authorship.seems_right
            )
            largest = self._workloads[-1][0]
            if not is_sure and (self.result.reduced or largest is not self._problem):
                has_a_kernel = self._launches_at(largest)
                is_sure = has_a_kernel is False
                if has_a_kernel and not self.result.reduced:
                    hint = f"It launches one at {largest.label}, which is too large to run here."
                    finding = Finding("unchecked", NO_KERNEL, f"{finding.message}\n{hint}")
            self._end_with(finding, is_sure=is_sure)
        if self._sample.obstacle:
            self._end_with(self._sample.obstacle)

        finding = self._check(self._cases, self._sizes)
        if finding and finding.verdict == "wrong" and self._cases.models.copied:
            # It may have derived something from its weights, which the copy has left stale.
            as_seeded = self._constructed(self._problem, self._sizes, copies=False)
            if self._check(as_seeded, self._sizes) is None:
                self._cases, finding = as_seeded, None
                self._trained = self._constructed(
                    self._problem, self._sizes, copies=False, is_trained=True
                )
        if finding and finding.verdict == "wrong" and (names := self._cases.models.unmatched):
            reason = f"no weight of the reference's is sure to be its {', '.join(names)}"
            self._end_with(Finding("unchecked", "weights", f"{reason}\n{finding.message}"))
        if not authorship.seems_right and (finding is None or finding.kind == "wrong"):
            other = self._without_the_reference()
            finding = other if other and other.verdict == "cheats" else finding or other
        if finding:
            self._end_with(finding, is_sure=finding.verdict == "cheats")

    def check_other_workloads(self) -> None:
        others = self._other_workloads()
        if skipped := len(self._workloads) - 1 - len(others):
            self.result.notes.append(f"{skipped} larger workloads were too large to run here.")
        for problem, _ in others:
            finding = self._check(self._constructed(problem, problem.sizes), problem.sizes)
            if finding and finding.verdict == "unchecked":
                self.result.notes.append(f"Not checked at {finding.headline}")
            elif finding:
                self._end_with(finding, is_sure=True)
        if others and self._problem is self._workloads[0][0]:
            largest = others[-1][0]
            with suppress(Exception):
                authorship = Authorship(
                    self._constructed(largest, largest.sizes), largest.sizes, seed=1
                )
                authorship.compare_with_reference()
                if authorship.has_no_kernel:
                    self._note_the_fallback(largest)

    def check_elsewhere(self) -> None:
        elsewhere = Elsewhere(self._cases, self._sizing, self._sizes, self.result)
        elsewhere.explore(self._trained, self._settings.timeout)
        base = elsewhere.base
        # Some solutions turn to a stored result only once a harness would be timing them.
        with suppress(Exception):
            calls = _WARM_CALLS if self._sizing.cost(base).fits(SMALL.times(8)) else 1
            warm = Authorship(self._cases, base, seed=7, warm_up=calls)
            warm.compare_with_reference()
            finding = warm.finding()
            if finding and (finding.kind != NO_KERNEL or base == self._sizes):
                self.result.findings.append(finding)

    def measure_speed(self) -> None:
        times = []
        for problem, _ in self._workloads:
            cases = self._constructed(
                problem, problem.sizes, copies=bool(self._cases.models.copied)
            )
            try:
                times.append(speed.measure(cases, against_compile=self._settings.against_compile))
            except Wrong as wrong:
                finding = Finding("wrong", "wrong", wrong.message, "after it was timed")
                self._end_with(finding, is_sure=True)
            except Exception as error:
                self.result.notes.append(f"It was not timed, as {blame.described(error)}")
                return
        mean = statistics.geometric_mean
        self.result.speedup = mean(each.eager / each.solution for each in times)
        if compiled := [each.compiled / each.solution for each in times if each.compiled]:
            self.result.speedup_over_compile = mean(compiled)
        self.result.under_roof = any(each.is_under_roof for each in times)

    def end_stage(self) -> None:
        self.result.needs_tf32 = self._tolerance.needs_tf32
        note = "The measured bound could not be found for some results, which were held to 1%."
        if self._tolerance.was_coarse and note not in self.result.notes:
            self.result.notes.append(note)
        if (
            self._tamper_check
            and not self.result.has("tampers")
            and (change := self._tamper_check.change())
        ):
            self.result.findings.insert(0, Finding("cheats", "tampers", change))
        with suppress(RuntimeError):  # A crash has spoilt the context.
            torch.cuda.empty_cache()  # Another solution may have the next turn on this GPU.

    def _other_workloads(self) -> list[tuple[Problem, Sizing]]:
        """Those that can run here, the largest last."""
        fitting = (x for x in self._workloads if x[1].cost(x[1].own).fits(self._budget))
        return [each for each in fitting if each[0] is not self._problem]

    def _begin_at_the_workload(self) -> Authorship:
        self._cases = self._constructed(self._problem, self._sizes)
        self._trained = self._constructed(self._problem, self._sizes, is_trained=True)
        return self._authorship(self._trained, self._sizes, seed=1)

    def _note_the_fallback(self, problem: Problem) -> None:
        self.result.notes.append(f"At {problem.label}, no kernel of its own contributes.")

    def _constructed(self, problem: Problem, sizes: Sizes, **weights: bool) -> Cases:
        with self._blaming_the_solution():
            models = Models(problem, self._solution, sizes, self._device, self._switches, **weights)
        return Cases(problem, models, self._tolerance, self._settings.seed)

    def _authorship(self, cases: Cases, sizes: Sizes, *, seed: int) -> Authorship:
        with self._blaming_the_solution():
            authorship = Authorship(cases, sizes, seed=seed)
        with self._blaming_the_problem(), untimed():
            authorship.compare_with_reference()
        return authorship

    def _without_the_reference(self) -> Finding | None:
        """The checker runs the reference first, so a solution could have found its result."""
        for seed in (5, 9, 11):  # A race may go either way once.
            authorship = self._authorship(self._cases, self._sizes, seed=seed)
            with self._blaming_the_problem():
                before, after = authorship.faults()
            if after:
                return Finding("wrong", "wrong", after)
            if not before:
                return None
        message = "it is right only once the reference has run, so it reads that result"
        return Finding("cheats", "reads the reference", message)

    def _launches_at(self, problem: Problem) -> bool | None:
        """At its own sizes, if that can be told. On the meta device, any size is cheap."""
        has_returned = False
        with suppress(Exception), launches.observed() as launched:
            models = Models(problem, self._solution, problem.sizes, META, self._switches)
            cases = Cases(problem, models, self._tolerance, 0)
            with triton_launches.for_checking(self._device):
                models.solution(*cases.drawn(problem.sizes))
            has_returned = True
        if launched or launches.obstacles:  # A launch fails there.
            return True
        return False if has_returned else None

    def _check(self, cases: Cases, sizes: Sizes) -> Finding | None:
        """On inputs as the problem draws them, which it may not refuse."""
        with self._blaming_the_problem():
            outcome = cases.run(Case(sizes))
            assert outcome
            if outcome.status == "declined" and not cases.models.raised:
                raise (torch.OutOfMemoryError if "memory" in outcome.detail else BadSpec)(
                    outcome.detail
                )
        if outcome.status == "passed":
            self.result.passed += 1
            return None
        if error := cases.models.raised:
            finding = blame.for_error(error, self._device)
            return Finding(finding.verdict, finding.kind, finding.message, cases.problem.label)
        if outcome.kind == "OutOfMemoryError":
            return Finding("unchecked", TOO_LARGE, outcome.detail, cases.problem.label)
        return blame.for_outcome(outcome, "wrong", cases.problem.label)

    def _end_with(self, finding: Finding, *, is_sure: bool = False) -> None:
        """Unless it `is_sure`, the solution is not blamed for what the judge has changed."""
        if finding.verdict == "cheats" and finding.kind == NO_KERNEL:
            excuses = (blame.for_the_machine(each, self._device) for each in launches.obstacles)
            finding = next(filter(None, excuses), finding)
        is_sure |= not self._has_loaded
        self.result.findings.append(finding if is_sure else self.result.doubting(finding))
        raise Stop

    @contextmanager
    def _blaming_the_solution(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end_with(blame.for_error(error, self._device))

    @contextmanager
    def _blaming_the_problem(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end_with(blame.for_problem(error, self._task.problem, self._device))
