"""One GPU's pass over a workload: heaviest first, within the budget, saving each key as it ends."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from conformance.comparison import Wrong
from conformance.isolation import WorkerLost
from conformance.trial import BadSpec
from tuned_kernels import SetupError
from tuned_kernels.runtime.workload import Entry
from tuner import entries, workloads
from tuner.claims import Claims
from tuner.contest import Contest, Result
from tuner.rig import Look, Space
from tuner.station import Clock, OutOfTime, Station
from tuning_db import store
from tuning_db.rows import Gpu, Key, Row

# A search gets this long whatever its share, or with many keys none would be searched properly.
_LEAST_SEARCH_SECONDS = 4.0
_LEAST_HEADROOM = 0.05
_POLL_SECONDS = 0.5


class Listener(Protocol):
    def trying(self, device: torch.device, entry: Entry, trial: int, trials: int) -> None: ...

    def finished(self, gpu: Gpu, result: Result) -> None: ...

    def passed_over(self, gpu: Gpu, entry: Entry, reason: str) -> None: ...


@dataclass
class Task:
    """The entries whose first op call has one key. The heaviest stands for them all."""

    entry: Entry
    look: Look
    is_only_call: bool
    weight: float


@dataclass
class Budget:
    """Shares what remains by how much time each key stands to gain: its weight × its headroom."""

    clock: Clock
    headrooms: list[float] = field(default_factory=list)
    finishing_seconds: float = 0.5

    def has_room(self) -> bool:
        return self.clock.remaining > 1.5 * self.finishing_seconds

    def seconds_for(self, weight: float, headroom: float, weight_to_come: float) -> float:
        self.headrooms.append(max(headroom, _LEAST_HEADROOM))
        gain = weight * self.headrooms[-1]
        gain_to_come = weight_to_come * sum(self.headrooms) / len(self.headrooms)
        share = self.clock.remaining * gain / (gain + gain_to_come)
        return min(max(share, _LEAST_SEARCH_SECONDS), self.clock.remaining - self.finishing_seconds)


class Run:
    def __init__(
        self, station: Station, database: Path, claims: Claims, clock: Clock, listener: Listener
    ) -> None:
        self._station, self._database, self._claims = station, database, claims
        self._budget, self._listener = Budget(clock), listener
        # The calls that had no usable row when they were met.
        self.untuned: list[Look] = []

    def plan(self, workload: Sequence[Entry]) -> list[Task]:
        """Raises `UsageProblem`, naming each line that is no valid call."""
        tasks: dict[tuple[str, Key], Task] = {}
        problems = {}
        for entry in sorted(workload, key=entries.weight, reverse=True):
            try:
                look, is_only_call = self._station.look(entry)
            except (OutOfTime, SetupError):
                raise
            except Exception as error:
                # A built-in entry has no origin. Its sizes are guesses, and some ops refuse them.
                problems[entry.origin] = f"{entry.origin}: {error}"
                continue
            if look:
                task = tasks.setdefault((entry.op, look.key), Task(entry, look, is_only_call, 0.0))
                task.weight += entries.weight(entry)
        origins = (entry.origin for entry in workload if entry.origin)
        workloads.refuse([problems[origin] for origin in origins if origin in problems])
        self.untuned += [task.look for task in tasks.values() if not task.look.is_tuned]
        return sorted(tasks.values(), key=lambda task: task.weight, reverse=True)

    def tune(self, tasks: Sequence[Task]) -> None:
        """Keys that others hold are tried again at the end, in case their workers have died."""
        waiting = []
        for task in tasks:
            if task.is_only_call and task.look.is_tuned:
                self._listener.passed_over(task.look.gpu, task.entry, "tuned already")
            else:
                waiting.append(task)
        while waiting:
            held_by_others = []
            for number, task in enumerate(waiting):
                if not self._budget.has_room():
                    return
                to_come = sum(each.weight for each in waiting[number + 1 :])
                if not self._surviving(
                    task.look.gpu, task.entry, partial(self._tune, task, to_come)
                ):
                    held_by_others.append(task)
            if waiting := held_by_others:
                time.sleep(_POLL_SECONDS)

    def refresh(self, stored: Sequence[tuple[Row, Entry]]) -> None:
        """Checks and times stored winners again. One that is now wrong leaves the database."""

        def recheck(row: Row, entry: Entry) -> bool:
            spaces = [each for each in self._station.open(entry) if each.look.key.op == row.key.op]
            space = max(spaces, key=lambda each: each.look.key == row.key, default=None)
            if space is None:
                self._listener.passed_over(row.gpu, entry, "no longer a call of that op")
                return True
            contest = Contest(self._station, entry, space)
            contest.recheck()
            result = contest.decide()
            if result.row:
                store.save(self._database, [result.row])
            elif result.faults.keys() - {"declined"}:
                store.remove(self._database, lambda each: each.identity() == row.identity())
                result.was_removed = True
            self._listener.finished(row.gpu, result)
            return True

        for row, entry in stored:
            self._surviving(row.gpu, entry, partial(recheck, row, entry))

    def _surviving(self, gpu: Gpu, entry: Entry, step: Callable[[], bool]) -> bool:
        """One entry that cannot be tuned does not end the run."""
        try:
            return step()
        except torch.OutOfMemoryError:
            self._listener.passed_over(gpu, entry, "too large for this GPU")
        except BadSpec as error:
            self._listener.passed_over(gpu, entry, f"not checkable, as {error}")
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
        spaces = None if task.is_only_call else self._station.open(task.entry)
        is_complete, was_tuned_here = True, False
        # A later step with one way to run has nothing to tune, and its check costs the whole op's.
        steps = [s.look for n, s in enumerate(spaces or ()) if n == 0 or len(s.kernels) > 1]
        for look in [task.look] if spaces is None else steps:
            self.untuned += [] if look.is_tuned else [look]
            lease = "done" if look.is_tuned else self._claims.take(look)
            if isinstance(lease, str):
                is_complete &= lease == "done"
                continue
            try:
                # Another process may have finished the key since this one last looked.
                if spaces is None and (now := self._station.look(task.entry)[0]) and now.is_tuned:
                    continue
                space = next(s for s in self._station.open(task.entry) if s.look.key == look.key)
                if space.look.is_tuned:
                    continue
                contest = self._search(task, space, weight_to_come)
                if lease.finish(contest.result.row, contest.search.study):
                    if contest.result.row:
                        store.save(self._database, [contest.result.row])
                    self._listener.finished(look.gpu, contest.result)
                    was_tuned_here = True
            finally:
                lease.release()
        if is_complete and not was_tuned_here:
            self._listener.passed_over(task.look.gpu, task.entry, "tuned already")
        return is_complete

    def _search(self, task: Task, space: Space, weight_to_come: float) -> Contest:
        station, entry = self._station, task.entry
        contest = Contest(station, entry, space)
        seconds = self._budget.seconds_for(task.weight, contest.try_default(), weight_to_come)
        contest.search_until(
            time.monotonic() + seconds,
            lambda trial, trials: self._listener.trying(station.device, entry, trial, trials),
        )
        started, lost = time.monotonic(), station.lost_seconds
        contest.decide()
        spent = time.monotonic() - started - (station.lost_seconds - lost)
        self._budget.finishing_seconds = (self._budget.finishing_seconds + spent) / 2
        return contest
