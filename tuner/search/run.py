"""One GPU's pass over a workload: heaviest first, within the budget, saving each key as it ends."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest

from tuned_kernels.tuning.workload import Entry
from tuner.measure.client import WorkerClient
from tuner.measure.clock import FULL_SEARCH_SECONDS, Budget, Clock, OutOfTime
from tuner.measure.worker import KeyInfo, Space
from tuner.search import survey
from tuner.search.finishing import Finisher, Undecided
from tuner.search.kept_trials import KeptTrials
from tuner.search.key_tuning import KeyTuning
from tuner.search.leases import Lease, Leases
from tuner.search.listener import Listener
from tuner.search.options import Options
from tuner.search.planning import Planner, Task
from tuner.search.sampler import LOOKAHEAD
from tuning_db import store
from tuning_db.rows import Row

_POLL_SECONDS = 0.5
# Of the time that is left, so much may go on finding keys before any is tuned.
_PLANNING_SHARE = 0.12
_SURVEY_SHARE = 0.15
# When time is short, this share of it goes on searches before any of their winners is checked.
_SEARCH_SHARE = 0.4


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
        self._finisher = Finisher(client, options.database, self._kept, self._budget, listener)
        # The calls that had no usable row when they were met.
        self.untuned: list[KeyInfo] = []

    def tune(self, workload: Sequence[Entry]) -> None:
        """Raises `UsageProblem`, naming each line that is no valid call."""
        planner = Planner(workload, self._client.key_info)
        with self._finisher.lending():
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
        for task in tasks:
            if task.is_only_call and self._kept.is_done(task.info):
                self._listener.passed_over(task.info.gpu, task.entry, "tuned already")
            else:
                waiting.append(task)
        if is_short := self._budget.is_short_for(len(waiting)):
            survey.reweigh(self._client, waiting, _SURVEY_SHARE * self._budget.clock.remaining)
        waiting.sort(key=lambda task: (task.info.is_tuned, -task.weight))  # New keys gain more.
        while waiting and self._budget.has_time():
            with self._finisher.deciding():
                waiting = self._tune_each(waiting, is_short)
            if waiting:
                self._finisher.lend(wait=True)  # The others may be waiting for these keys.
                time.sleep(_POLL_SECONDS)

    def _tune_each(self, tasks: Sequence[Task], is_short: bool) -> list[Task]:
        """Returns those that other workers hold.

        A check takes longer than a search, and holds up its timings. So with little time, many keys
        are searched first, and the checks then go to the winners that gain most.
        """
        held_by_others, to_come, keys_to_come = [], sum(x.weight for x in tasks), len(tasks)
        clock = self._budget.clock
        checks_at = (1 - _SEARCH_SHARE) * clock.remaining
        for task, following in zip_longest(tasks, tasks[1:]):
            if clock.remaining < checks_at:
                self._finisher.decide(only_gains=True)
                checks_at = (1 - _SEARCH_SHARE) * clock.remaining
            if not self._budget.has_time():
                break
            to_come, keys_to_come = max(to_come - task.weight, 0), keys_to_come - 1
            weight = task.weight * (_SEARCH_SHARE if is_short else 1)
            seconds = partial(self._budget.seconds_for, weight, to_come, keys_to_come)
            step = partial(self._tune, task, seconds, following, is_short)
            if not self._finisher.surviving(task.info.gpu, task.entry, step):
                held_by_others.append(task)
        return held_by_others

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
            tuning.run_final()
            result = tuning.decide()
            if not result.row and result.faults.keys() - {"declined"}:
                store.remove(self._database, lambda each: each.identity() == row.identity())
                result.was_removed = True
            self._finisher.conclude(row.gpu, tuning, None, [])
            return True

        self._listener.planned({row.identity() for row, _ in stored})
        with self._finisher.lending():
            for row, entry in stored:
                self._finisher.surviving(row.gpu, entry, partial(recheck, row, entry))

    def _tune(
        self, task: Task, seconds: Callable[[], float], following: Task | None, is_short: bool
    ) -> bool:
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
                if not (space := self._space_if_unfinished(task, info)):
                    continue
                if following and is_short:
                    self._client.compile_ahead(following.entry, LOOKAHEAD)
                self._finisher.add(self._search(task.entry, space, lease, seconds(), is_short))
                held.pop_all()
                was_tuned_here = True
            if not is_short:
                self._finisher.decide()
        if is_complete and not was_tuned_here:
            self._listener.passed_over(task.info.gpu, task.entry, "tuned already")
        return is_complete

    def _space_if_unfinished(self, task: Task, info: KeyInfo) -> Space | None:
        """Another process may have finished the key before this one took its lease."""
        # The key of a lone call is found without building its tensors.
        now = self._client.key_info(task.entry)[0] if task.is_only_call else None
        if now and self._kept.is_done(now):
            return None
        space = next(each for each in self._client.open(task.entry) if each.info.key == info.key)
        return space if now or not self._kept.is_done(space.info) else None

    def _search(
        self, entry: Entry, space: Space, lease: Lease, seconds: float, is_short: bool
    ) -> Undecided:
        tuning = KeyTuning(
            self._client, entry, space, self._kept.reusable(space), is_short=is_short
        )
        save = partial(self._kept.save_unfinished, (entry, space, tuning.trials))

        def on_trial(trial: int, trials: int) -> None:
            self._listener.trying(self._client.device, entry, trial, trials)
            if self._kept.is_due:
                save()
                self._finisher.save_trials()

        if is_short:
            seconds = min(seconds, FULL_SEARCH_SECONDS)
        try:
            tuning.search_until(time.monotonic() + seconds, on_trial)
            tuning.run_final()
        except OutOfTime:
            save()
            raise
        is_finished = seconds >= FULL_SEARCH_SECONDS or not tuning.was_cut_short
        return Undecided(entry, space, tuning, lease, is_finished)
