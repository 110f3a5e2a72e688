"""Timing each key once before any is searched, to learn where there is time to win."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait

from tuner.measure.client import WorkerClient
from tuner.search.planning import Task
from tuner.workloads import entries

# So many keys' kernels compile while an earlier key is timed.
_COMPILED_AHEAD = 16
# The roof is an estimate, so a call that seems to have reached it may still gain a little.
_LEAST_HEADROOM = 0.02


def reweigh(client: WorkerClient, tasks: Sequence[Task], seconds: float) -> None:
    """Turns each weight from bytes into the microseconds that the key's calls spend above the roof.

    A key that fails, or is not reached in `seconds`, is taken to lose as much for each byte as the
    median of the others. Its search will report the failure.
    """
    deadline, rates = time.monotonic() + seconds, {}
    for task, compiling in _compiled_ahead(client, tasks):
        wait(compiling)
        glance = client.glance(task.entry)
        if glance.time_us:
            above = max(glance.time_us - glance.roof_us, _LEAST_HEADROOM * glance.time_us)
            rates[id(task)] = above * task.entry.count / entries.weight(task.entry)
        if time.monotonic() > deadline:
            break
    usual = statistics.median(rates.values()) if rates else 1.0
    for task in tasks:
        task.weight *= rates.get(id(task), usual)


def _compiled_ahead(
    client: WorkerClient, tasks: Sequence[Task]
) -> Iterator[tuple[Task, list[Future[None]]]]:
    started: deque[tuple[Task, list[Future[None]]]] = deque()
    for task in tasks:
        started.append((task, client.compile_ahead(task.entry, choices=1)))
        if len(started) > _COMPILED_AHEAD:
            yield started.popleft()
    yield from started
