"""Finding a workload's keys, the heaviest first, in no more time than the budget can spare."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tuned_kernels import SetupError
from tuned_kernels.tuning.workload import Entry, SparseEntry, TensorEntry
from tuner.measure.clock import OutOfTime
from tuner.measure.worker import KeyInfo
from tuner.workloads import entries, sources
from tuning_db.rows import Key

# However short the budget, a workload of this many calls is validated whole before any tuning.
_LEAST_ENTRIES = 200


@dataclass
class Task:
    """The entries whose first op call has one key. The heaviest stands for them all."""

    entry: Entry
    info: KeyInfo
    is_only_call: bool
    weight: float


@dataclass
class _Similar:
    """Entries that are likely to share a key. The first speaks for those that are unseen."""

    entries: list[tuple[float, Entry]]
    unseen_weight: float = 0.0
    task: Task | None = None


class Planner:
    """A key takes milliseconds to find, and a recording may hold a great many shapes."""

    def __init__(
        self, workload: Sequence[Entry], key_info: Callable[[Entry], tuple[KeyInfo | None, bool]]
    ) -> None:
        self._key_info = key_info
        self._origins = [entry.origin for entry in workload if entry.origin]
        self._tasks: dict[tuple[str, Key], Task] = {}
        groups: dict[Hashable, _Similar] = {}
        for entry in workload:
            resemblance = entry.op, entry.module, _roughly(tuple(entry.args.items()))
            group = groups.setdefault(resemblance, _Similar([]))
            group.entries.append((weight := entries.weight(entry), entry))
            group.unseen_weight += weight
        self._groups = sorted(groups.values(), key=lambda group: -group.unseen_weight)
        for group in self._groups:
            group.entries.sort(key=lambda weighed: -weighed[0])
        others = [(group, *each) for group in self._groups for each in group.entries[1:]]
        random.shuffle(others)  # A run that cannot look at them all looks at others than the last.
        self._queue = deque([*((group, *group.entries[0]) for group in self._groups), *others])

    @property
    def unseen(self) -> int:
        return len(self._queue)

    def next_tasks(self, seconds: float) -> list[Task]:
        """The new keys found in about that time. Raises `UsageProblem` for invalid calls."""
        known, problems, deadline = len(self._tasks), {}, 0.0
        for count in range(self.unseen):
            if count >= _LEAST_ENTRIES and time.monotonic() > deadline:
                break
            group, weight, entry = self._queue.popleft()
            group.unseen_weight -= weight
            try:
                info, is_only_call = self._key_info(entry)
            except (OutOfTime, SetupError):
                raise
            except Exception as error:
                # A built-in entry has no origin. Its sizes are guesses, and some ops refuse them.
                problems[entry.origin] = f"{entry.origin}: {error}"
                continue
            deadline = deadline or time.monotonic() + seconds  # The first starts the worker.
            if info:
                task = self._task(entry, weight, info, is_only_call)
                group.task = group.task or task
        sources.refuse([problems[origin] for origin in self._origins if origin in problems])
        tasks = list(self._tasks.values())[known:]
        for group in self._groups:
            if group.task:
                group.task.weight += max(group.unseen_weight, 0)
        return sorted(tasks, key=lambda task: -task.weight)

    def _task(self, entry: Entry, weight: float, info: KeyInfo, is_only_call: bool) -> Task:
        task = self._tasks.setdefault((entry.op, info.key), Task(entry, info, is_only_call, 0.0))
        if weight > entries.weight(task.entry):
            task.entry = entry
        task.weight += weight
        return task


def _roughly(value: object) -> Hashable:
    """An argument with its sizes rounded to powers of two, and without a float's value."""
    if isinstance(value, TensorEntry):
        order = sorted(range(len(value.shape)), key=value.strides.__getitem__)
        return value.dtype, _roughly(value.shape), tuple(order), value.offset, value.lazy
    if isinstance(value, SparseEntry):
        return value.dtype, value.layout, _roughly((*value.shape, value.entries))
    if isinstance(value, tuple | list):
        return tuple(map(_roughly, value))
    if type(value) is int and value > 8:
        return (value * value).bit_length() // 2, value % 8 == 0
    return value if isinstance(value, int | str) else type(value).__name__
