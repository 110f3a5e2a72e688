"""Sharing the jobs of several checks among threads, the most urgent check first."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import IntEnum
from functools import partial

from conformance.draw import Case
from conformance.engine.report import Failure
from conformance.engine.runner import Outcome
from tuner.measure.clock import Clock

Job = Callable[[], object]


class Urgency(IntEnum):
    AWAITED = 0
    WINNING = 1  # It has won its final, and its row waits for this verdict.
    LENDING = 2  # Its row is stored, and waits to be lent.
    LEADING = 3  # It is the fastest so far of a search that is going on.
    SET_ASIDE = 4


class Abandoned(Exception):
    """Ends a job whose check another job has settled."""


class Check:
    """A verdict in the making. The jobs of each of its `stages` may run side by side."""

    def __init__(self, stages: Callable[[Check], Iterator[list[Job]]]) -> None:
        self.passed: list[Case] = []
        self.outcomes: dict[Hashable, Outcome] = {}
        self.failure: Failure | None = None
        self.error: Exception | None = None
        self.is_done, self.urgency = False, Urgency.SET_ASIDE
        self.stages, self.running = stages(self), 0
        self.jobs: deque[Job] = deque()


class CheckQueue:
    """Has a thread for each of `starts`, which that thread calls first.

    Half of the threads work only on a check that is awaited, and so leave cores to the search.
    """

    def __init__(self, starts: Sequence[Job], clock: Clock) -> None:
        self._clock, self._changed, self._is_closed = clock, threading.Condition(), False
        self._checks: dict[Hashable, Check] = {}
        for number, start in enumerate(starts):
            limit = Urgency.LEADING if 2 * number < len(starts) else Urgency.AWAITED
            threading.Thread(target=self._work, args=(start, limit), daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def put(
        self, name: Hashable, stages: Callable[[Check], Iterator[list[Job]]], urgency: Urgency
    ) -> Check:
        """The check of that name, which may have begun or ended. Only the latest leads."""
        with self._changed:
            for other in self._checks.values():
                if other.urgency in (Urgency.AWAITED, Urgency.LEADING):
                    other.urgency = Urgency.SET_ASIDE
            check = self._checks.get(name) or self._checks.setdefault(name, Check(stages))
            check.urgency = min(check.urgency, urgency)  # Several keys may need one verdict.
            self._changed.notify_all()
        return check

    def wait(self, check: Check) -> Failure | None:
        with self._changed:
            check.urgency = Urgency.AWAITED
            self._changed.notify_all()
            while not check.is_done:
                self._clock.raise_if_cut_off()
                self._changed.wait(0.1)
        if check.error:
            raise check.error
        return check.failure

    def _work(self, start: Job, least_urgent: Urgency) -> None:
        start()
        while taken := self._take(least_urgent):
            check, job = taken
            try:
                job()
            except Abandoned:
                pass
            except Failure as failure:
                check.failure, check.is_done = check.failure or failure, True
            except Exception as error:
                check.error, check.is_done = check.error or error, True
            with self._changed:
                check.running -= 1
                self._changed.notify_all()

    def _take(self, least_urgent: Urgency) -> tuple[Check, Job] | None:
        with self._changed:
            while not self._is_closed:
                ready = [
                    each
                    for each in self._checks.values()
                    if not each.is_done and each.urgency <= least_urgent
                    if each.jobs or not each.running
                ]
                if ready:
                    check = min(ready, key=lambda each: each.urgency)
                    check.running += 1
                    # A stage is itself made by a job, as that may take a while.
                    job = check.jobs.popleft() if check.jobs else partial(self._next_stage, check)
                    return check, job
                self._changed.wait()
        return None

    def _next_stage(self, check: Check) -> None:
        jobs = next(check.stages, None)
        with self._changed:
            check.jobs.extend(jobs or ())
            check.is_done |= jobs is None
