"""One GPU's pass over a workload: heaviest first, within the budget, saving each key as it ends."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import torch

from conformance.comparison import Wrong
from conformance.engine.trial import BadSpec
from conformance.engine.worker import WorkerLost
from tuned_kernels.tuning.workload import Entry
from tuner.measure.checker import summary
from tuner.measure.client import WorkerClient
from tuner.measure.clock import Budget, Clock, OutOfTime
from tuner.measure.worker import KeyInfo, Space, Unclaimed
from tuner.search.kept_trials import KeptTrials
from tuner.search.key_tuning import KeyTuning, Result
from tuner.search.leases import Lease, Leases
from tuner.search.options import Options
from tuner.search.planning import Planner, Task
from tuning_db import store
from tuning_db.rows import Gpu, Row
from tuning_db.searches import KeptSearch

NOT_CHECKABLE = "not checkable"
_POLL_SECONDS = 0.5
# Of the time that is left, so much may go on finding keys before any is tuned.
_PLANNING_SHARE = 0.12


class Listener(Protocol):
    def planned(self, keys: Iterable[Hashable]) -> None: ...

    def left_unseen(self, calls: int) -> None: ...

    def not_lent(self, result: Result, fault: str | None) -> None:
        """With no `fault`, there was no time to check the sibling ops."""

    def trying(self, device: torch.device, entry: Entry, trial: int, trials: int) -> None: ...

    def finished(self, gpu: Gpu, result: Result) -> None: ...

    def passed_over(self, gpu: Gpu, entry: Entry, reason: str) -> None: ...


class _Unlent(NamedTuple):
    """A row that is stored, while its winner is checked on the sibling ops."""

    tuning: KeyTuning
    lease: Lease | None


class Run:
    def __init__(
        self,
        client: WorkerClient,
        options: Options,
        leases: Leases,
        clock: Clock,
        listener: Listener,
    ) -> None:
        self._client, self._database, self._leases = client, options.database, leases
        self._kept = KeptTrials(options.database, options.budget, options.timeout)
        self._budget, self._listener = Budget(clock), listener
        self._unlent: list[_Unlent] = []
        # The calls that had no usable row when they were met.
        self.untuned: list[KeyInfo] = []

    def tune(self, workload: Sequence[Entry]) -> None:
        """Raises `UsageProblem`, naming each line that is no valid call."""
        planner = Planner(workload, self._client.key_info)
        with self._lending():
            try:
                while planner.unseen and self._budget.has_time():
                    tasks = planner.next_tasks(_PLANNING_SHARE * self._budget.clock.remaining)
                    self.untuned += [task.info for task in tasks if not task.info.is_tuned]
                    self._listener.planned(
                        {(t.info.gpu.name, t.entry.op, t.info.key) for t in tasks}
                    )
                    self._tune_all(tasks)
            finally:
                self._listener.left_unseen(planner.unseen)

    def _tune_all(self, tasks: Sequence[Task]) -> None:
        """Keys that others hold are tried again at the end, in case their workers have died."""
        waiting = []
        for task in sorted(tasks, key=lambda task: task.info.is_tuned):  # New keys gain more.
            if task.is_only_call and self._kept.is_done(task.info):
                self._listener.passed_over(task.info.gpu, task.entry, "tuned already")
            else:
                waiting.append(task)
        while waiting:
            held_by_others, to_come = [], sum(each.weight for each in waiting)
            for task in waiting:
                if not self._budget.has_time():
                    return
                to_come = max(to_come - task.weight, 0)
                if not self._surviving(
                    task.info.gpu, task.entry, partial(self._tune, task, to_come)
                ):
                    held_by_others.append(task)
            if waiting := held_by_others:
                self._lend(wait=True)  # The others may be waiting for these keys.
                time.sleep(_POLL_SECONDS)

    def refresh(self, stored: Sequence[tuple[Row, Entry]]) -> None:
        """Checks and times stored winners again. One that is now wrong leaves the database."""

        def recheck(row: Row, entry: Entry) -> bool:
            spaces = [each for each in self._client.open(entry) if each.info.key.op == row.key.op]
            space = max(spaces, key=lambda each: each.info.key == row.key, default=None)
            if space is None:
                self._listener.passed_over(row.gpu, entry, "no longer a call of that op")
                return True
            tuning = KeyTuning(self._client, entry, space)
            tuning.recheck()
            result = tuning.decide()
            if not result.row and result.faults.keys() - {"declined"}:
                store.remove(self._database, lambda each: each.identity() == row.identity())
                result.was_removed = True
            self._conclude(row.gpu, tuning, None, [])
            return True

        self._listener.planned({row.identity() for row, _ in stored})
        with self._lending():
            for row, entry in stored:
                self._surviving(row.gpu, entry, partial(recheck, row, entry))

    def _conclude(
        self, gpu: Gpu, tuning: KeyTuning, lease: Lease | None, kept: list[KeptSearch]
    ) -> None:
        result = tuning.result
        if result.row or kept:
            store.save(self._database, [result.row] if result.row else [], kept)
        self._listener.finished(gpu, result)
        if tuning.lending:
            self._unlent.append(_Unlent(tuning, lease))
        self._lend(wait=False)

    @contextmanager
    def _lending(self) -> Iterator[None]:
        """The block's rows are lent as far as time allows."""
        try:
            yield
            self._lend(wait=True)
        finally:
            with suppress(OutOfTime):
                self._lend(wait=False)
            for each in self._unlent:
                self._listener.not_lent(each.tuning.result, None)
                _hand_in(*each)

    def _lend(self, *, wait: bool) -> None:
        checker = self._client.checker
        for each in self._unlent[:]:
            check, result = each.tuning.lending, each.tuning.result
            assert check
            assert result.row
            if not (wait or check.is_done):
                continue
            try:
                with checker.accounted():
                    failure = checker.wait(check)
                fault = summary(failure) if failure else None
            except WorkerLost as lost:
                fault = f"a worker was lost while choosing its sibling ops' cases: {lost}"
            self._unlent.remove(each)
            if fault:
                self._listener.not_lent(result, fault)
            else:
                result.row = replace(result.row, lends=True)
                store.save(self._database, [result.row])
            _hand_in(*each)

    def _surviving(self, gpu: Gpu, entry: Entry, step: Callable[[], bool]) -> bool:
        """One entry that cannot be tuned does not end the run."""
        try:
            return step()
        except torch.OutOfMemoryError:
            self._client.free_memory()
            self._listener.passed_over(gpu, entry, "too large for this GPU")
        except Unclaimed:
            self._listener.passed_over(gpu, entry, "outside its only= or dtypes=")
        except BadSpec as error:
            self._listener.passed_over(gpu, entry, f"{NOT_CHECKABLE}, as {error}")
        except (WorkerLost, Wrong) as error:
            fault = {
                "crash" if isinstance(error, WorkerLost) else "wrong": f"in the final: {error}"
            }
            self._listener.finished(
                gpu, Result(entry, entry.op, None, Counter(fault.keys()), fault)
            )
        return True

    def _tune(self, task: Task, weight_to_come: float) -> bool:
        """False if another worker holds one of the task's keys."""
        spaces = None if task.is_only_call else self._client.open(task.entry)
        is_complete, was_tuned_here = True, False
        # A later step with one way to run has nothing to tune, and its check costs the whole op's.
        steps = [s.info for n, s in enumerate(spaces or ()) if n == 0 or len(s.kernels) > 1]
        for info in [task.info] if spaces is None else steps:
            self.untuned += [] if info.is_tuned else [info]
            lease = "done" if self._kept.is_done(info) else self._leases.take(info)
            if isinstance(lease, str):
                is_complete &= lease == "done"
                continue
            with ExitStack() as held:
                held.callback(lease.release)
                # Another process may have finished the key since this one last looked.
                if (
                    spaces is None
                    and (now := self._client.key_info(task.entry)[0])
                    and self._kept.is_done(now)
                ):
                    continue
                space = next(s for s in self._client.open(task.entry) if s.info.key == info.key)
                if self._kept.is_done(space.info):
                    continue
                tuning = self._search(task, space, weight_to_come)
                # Other machines get the row once it is known whether it may be lent.
                if tuning.lending or lease.finish(tuning.result.row, tuning.search.study):
                    kept = self._kept.record(task.entry, space, tuning.trials, is_finished=True)
                    self._conclude(info.gpu, tuning, lease, [kept])
                    was_tuned_here = True
                    if tuning.lending:
                        held.pop_all()
        if is_complete and not was_tuned_here:
            self._listener.passed_over(task.info.gpu, task.entry, "tuned already")
        return is_complete

    def _search(self, task: Task, space: Space, weight_to_come: float) -> KeyTuning:
        client, entry = self._client, task.entry
        tuning = KeyTuning(client, entry, space, self._kept.reusable(space))
        save = partial(self._kept.save_unfinished, entry, space, tuning.trials)

        def on_trial(trial: int, trials: int) -> None:
            self._listener.trying(client.device, entry, trial, trials)
            if self._kept.is_due:
                save()

        try:
            seconds = self._budget.seconds_for(task.weight, tuning.try_default(), weight_to_come)
            tuning.search_until(time.monotonic() + seconds, on_trial)
            started, lost = time.monotonic(), client.lost_seconds
            tuning.decide()
        except OutOfTime:
            save()
            raise
        spent = time.monotonic() - started - (client.lost_seconds - lost)
        self._budget.finishing_seconds = (self._budget.finishing_seconds + spent) / 2
        return tuning


def _hand_in(tuning: KeyTuning, lease: Lease | None) -> None:
    if lease:
        try:
            lease.finish(tuning.result.row, tuning.search.study)
        finally:
            lease.release()
