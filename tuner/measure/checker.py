"""Running `conformance`'s cases on the candidates for a row, in workers beside the search."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import torch

from conformance.draw import Case
from conformance.engine.campaign import Campaign
from conformance.engine.groups import runs_at
from conformance.engine.memory_budget import release_memory
from conformance.engine.remote import RemoteRunner
from conformance.engine.report import Failure, Report
from conformance.engine.runner import Outcome
from conformance.engine.worker import Worker, WorkerLost
from tuned_kernels.runtime.sources import Kernel
from tuner.measure import scopes, selection
from tuner.measure.check_queue import Abandoned, Check, CheckQueue, Job, Urgency
from tuner.measure.clock import Clock
from tuner.measure.gpu_lock import GpuLock
from tuner.measure.scopes import EVERY_CALL, Candidate, Scope
from tuner.measure.selection import Selection, Step

_SHARES = 8
# A step takes a few seconds. One that hangs would keep every timing off the GPU.
_SELECTING_SECONDS = 120.0


@dataclass
class Statistics:
    """`seconds` is the time for which the search stood still, and `concurrent` cases ran beside it.

    Of the verdicts that keys asked for, so many were `checked`, and so many `reused`.
    """

    seconds: float = 0.0
    cases: int = 0
    concurrent: int = 0
    checked: int = 0
    reused: int = 0


class Checker:
    """`compile` starts to build kernels. Each worker serves one thread of the queue."""

    def __init__(
        self,
        workers: Sequence[Worker],
        device: torch.device,
        gpu: GpuLock,
        compile: Callable[[Sequence[Kernel]], Future[None]],
        clock: Clock,
        timeout: float,
    ) -> None:
        self.statistics = Statistics()
        self._workers, self._device, self._gpu, self._compile = workers, device, gpu, compile
        self._clock, self._timeout = clock, timeout
        self._consulted: set[Check] = set()
        self._failing: dict[str, list[Case]] = {}  # By op. The next candidate meets these first.
        self._thread = threading.local()
        self._holds_up_the_search = False
        self._queue = CheckQueue([partial(self._adopt, each) for each in workers], clock)
        self.wait = self._queue.wait

    def _adopt(self, worker: Worker) -> None:
        self._thread.worker = worker
        if self._device.type == "cuda":
            # A context takes seconds to make. If that fails, the first case will say why.
            with self._gpu.shared(), suppress(WorkerLost, RuntimeError):
                worker.call(torch.cuda.synchronize, self._device, deadline=self._clock.cutoff)

    def close(self) -> None:
        self._queue.close()
        for worker in self._workers:
            worker.close(grace=0)

    @contextmanager
    def accounted(self) -> Iterator[None]:
        """The block does nothing but check."""
        started, self._holds_up_the_search = time.monotonic(), True
        try:
            yield
        finally:
            self._holds_up_the_search = False
            self.statistics.seconds += time.monotonic() - started

    def count_case(self) -> None:
        self.statistics.cases += 1
        self.statistics.concurrent += not self._holds_up_the_search

    def start(self, candidate: Candidate, urgency: Urgency) -> Check:
        """The check of the candidate's own op."""
        check = self._queue.put(candidate, partial(self._own_stages, candidate), urgency)
        if urgency is Urgency.AWAITED:
            self.statistics.reused += check in self._consulted
            self._consulted.add(check)
            self.statistics.checked = len(self._consulted)
        return check

    def start_lending(self, candidate: Candidate, passed: Check) -> Check:
        """The check of its sibling ops, on cases like those that its own op has `passed`."""
        stages = partial(self._sibling_stages, candidate, passed.passed)
        return self._queue.put((candidate, "siblings"), stages, Urgency.LENDING)

    def _own_stages(self, candidate: Candidate, check: Check) -> Iterator[list[Job]]:
        """First the cases that other candidates failed, and then those of `conformance.check`."""
        if not candidate.has_rivals:
            return  # Its op runs the same kernel with or without a row.
        running = self._campaign(candidate, check)
        failing = self._failing.get(candidate.op, [])[:]
        yield self._trying((running, running.subject.draw(case).case) for case in failing)
        if not running.subject.is_ours:
            running.cases  # noqa: B018 (They are drawn once, before the jobs share them.)
            yield from self._groups(running, candidate.scope, check.passed, lambda x: x(running))
            return
        # Choosing the cases first lets all their kernels compile in one batch.
        found = Selection()
        select = partial(self._select, candidate, found)
        yield from self._groups(running, candidate.scope, found.cases, select)
        self._build(found.kernels)
        yield self._trying((running, case) for case in found.cases)

    def _groups(
        self, campaign: Campaign, scope: Scope, taken: list[Case], run: Callable[[Step], object]
    ) -> Iterator[list[Job]]:
        """Jobs that `run` a campaign's groups. `taken` fills with the cases not declined."""

        def job(method: str, *args: object) -> Job:
            return partial(run, methodcaller(method, *args))

        def report() -> Report:
            counted = Report(campaign.subject.name, "")
            counted.by_dtype["all"] = sum("grad" not in case for case in taken)
            return counted

        pinned = [g for g in campaign.groups if g.pins and runs_at(g, "quick", self._device)]
        jobs = {group.id: job("run", group, Report("", "")) for group in pinned}
        far = [jobs.pop(each.id) for each in pinned if each.pins.get("layout") == "far"]
        yield [*jobs.values(), *(far if campaign.subject.is_ours else self._alone(far))]
        (rest,) = (each for each in campaign.groups if each.sort == "accepted")
        if scope == EVERY_CALL:
            # The group is one job, which then finds the outcomes of its drawn cases ready.
            so_far = report()
            yield [job("try_case", x, Report("", "")) for x in campaign.top_up_cases(rest, so_far)]
            yield [job("top_up", rest, so_far)]
            return
        # A narrow scope takes few of the pinned cases, so most of its work is here.
        if campaign.subject.is_ours and not scopes.ordinary(taken):
            find = partial(selection.find_served, scope, self._device)
            yield [partial(run, partial(find, seed)) for seed in range(_SHARES)]
        known = scopes.ordinary(taken)
        shares = (replace(rest, id=f"{rest.id} {number}") for number in range(_SHARES))
        yield [job("top_up", each, report(), _SHARES, known) for each in shares]

    def _sibling_stages(
        self, candidate: Candidate, served: Sequence[Case], check: Check
    ) -> Iterator[list[Job]]:
        found = {sibling: Selection() for sibling in candidate.siblings()}
        step = partial(selection.try_alike, served)
        yield [partial(self._select, *each, step) for each in found.items()]
        self._build({kernel for each in found.values() for kernel in each.kernels})
        running = {each: self._campaign(each, check) for each in found if found[each].cases}
        yield self._trying((running[each], case) for each in running for case in found[each].cases)

    def _campaign(self, candidate: Candidate, check: Check) -> Campaign:
        run_case = partial(self._run_case, candidate, check)
        return selection.campaign_of(candidate, self._device, run_case)

    def _select(self, candidate: Candidate, found: Selection, step: Step) -> None:
        self._clock.raise_if_cut_off()
        question = selection.select, candidate, self._device, step
        try:
            with self._gpu.shared():
                deadline = min(time.monotonic() + _SELECTING_SECONDS, self._clock.cutoff)
                more = self._thread.worker.call(*question, deadline=deadline)
        except WorkerLost:
            self._clock.raise_if_cut_off()
            raise
        found.cases += more.cases
        found.kernels |= more.kernels

    def _build(self, kernels: Iterable[Kernel]) -> None:
        """Not in a worker, where a compiler would hold the GPU's lock."""
        wait([self._compile(list(kernels))])

    def _run_case(self, candidate: Candidate, check: Check, case: Case) -> Outcome:
        if check.is_done:
            raise Abandoned
        if outcome := check.outcomes.get(name := (candidate, repr(case))):
            return outcome
        with self._gpu.shared():
            outcome = check.outcomes[name] = self._remote(candidate).run_case(case)
        self._clock.raise_if_cut_off()  # The end of the budget is no hang.
        if outcome.status != "declined":
            self.count_case()
        if outcome.status == "passed":
            check.passed.append(case)
        if outcome.status == "failed" and case not in self._failing.setdefault(candidate.op, []):
            self._failing[candidate.op].append(case)
        return outcome

    def _remote(self, candidate: Candidate) -> RemoteRunner:
        self._clock.raise_if_cut_off()
        limits = {"timeout": self._timeout, "deadline": self._clock.cutoff}
        worker, device = self._thread.worker, self._device
        return RemoteRunner(worker, candidate.locator, device, every_variant=False, **limits)

    def _trying(self, cases: Iterable[tuple[Campaign, Case]]) -> list[Job]:
        near: list[Job] = []
        far: list[Job] = []
        for campaign, case in cases:
            attempt = partial(campaign.try_case, case, Report("", ""))
            (far if case["layout"] == "far" else near).append(attempt)
        return [*near, *self._alone(far)]

    def _alone(self, far: list[Job]) -> list[Job]:
        """A far case takes tens of gigabytes of a GPU, so nothing may run beside it."""

        def run() -> None:
            with self._gpu.alone():
                try:
                    for job in far:
                        job()
                finally:
                    with suppress(WorkerLost):
                        self._thread.worker.call(release_memory)

        return [run] if far and self._device.type == "cuda" else far


def summary(failure: Failure) -> str:
    """In one line, which ends with the `case=` that `conformance.check` takes."""
    lines = str(failure).partition("To reproduce it:")[0].splitlines()
    return "; ".join([*(" ".join(line.split()) for line in lines if line), f"case={failure.case}"])
