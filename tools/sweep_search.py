"""Searching one call of the sweep, for `measure_tuning`. Several such workers share one GPU.

Nothing is stored, so no candidate is checked. One that was wrong and fast would only make the
default look worse.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from conformance.comparison import first_line
from conformance.engine.devices import is_usable
from conformance.engine.forcing import ForcedConfig
from conformance.measuring import timing
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.sources import Kernel
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.measure.client import WorkerClient
from tuner.measure.clock import OutOfTime
from tuner.measure.worker import Final, Measurement, space_of
from tuner.measure.worker_pool import GpuTurns
from tuner.search.key_tuning import KeyTuning
from tuner.sweep.calls import SweptCall
from tuner.workloads import entries
from tuning_db.rows import Key

Record = dict[str, Any]

_COMPILER_THREADS = 3
# A call's trials may hold the GPU this long, so a slow call gets few.
_GPU_SECONDS = 0.5
# The most runs, and the most microseconds, for a trial and for each runner in a race.
_TRIAL, _RACE = (7, 3_000), (25, 20_000)
# Noise is nothing to a run that is so slow, so it is timed once.
_TIMED_ONCE_US = 30_000
_MOST_QUEUED_CALLS = 8


class Runner(NamedTuple):
    """The call under some choices, and the time of its first warm run."""

    work: timing.Work
    steps: list[tuple[Call, Plan]]
    first_us: float

    @property
    def label(self) -> str:
        return "; ".join(dict.fromkeys(plan.choice.label for _, plan in self.steps))


class SharedGpu(GpuTurns):
    """Counts the seconds for which this process has held it."""

    def __init__(self, device: torch.device, lock: Path) -> None:
        super().__init__(lock)
        self.device, self.seconds_held, self._since = device, 0.0, 0.0

    def take(self) -> None:
        super().take()
        self._since = time.monotonic()

    def give(self) -> None:
        super().give()
        self.seconds_held += time.monotonic() - self._since


class Timer:
    """Stands in for the tuner's `WorkerClient`, while the call's keys are searched in turn."""

    lost_seconds = 0.0

    def __init__(self, work: timing.Work, gpu: SharedGpu, compilers: ThreadPoolExecutor) -> None:
        self._work, self._gpu, self._compilers = work, gpu, compilers
        self._loaded: set[Kernel] = set()
        self._runners: dict[frozenset[tuple[Key, Choice]], Runner] = {}
        self.dispatched = self._prepared(Call.choose)
        self.steps = {x.key: x for x, _ in self.dispatched.steps if not x.problem.is_empty}
        self.winners: dict[Key, Choice] = {}
        self.key: Key | None = None

    def runner(self, choices: dict[Key, Choice]) -> Runner:
        """Dispatch chooses for the other keys."""
        changes = {key: each for key, each in choices.items() if each != self.steps[key].choose()}

        def choose(call: Call) -> Choice:
            choice = changes.get(call.key)
            return choice if choice and call.accepts(choice) else call.choose()

        if not changes:
            return self.dispatched
        if (name := frozenset(changes.items())) not in self._runners:
            self._runners[name] = self._prepared(choose)
        return self._runners[name]

    def times_us(self, runners: Sequence[Runner], most_runs: int, most_us: float) -> list[float]:
        """By turns. Runners that are one and the same get one time."""
        times = {each.work: each.first_us for each in runners}
        quick = [work for work, first_us in times.items() if first_us < _TIMED_ONCE_US]
        if quick:
            runs = max(min(most_runs, int(most_us / max(map(times.__getitem__, quick)))), 1)
            with self._gpu.held():
                steps = max(len(each.steps) for each in runners)
                times |= zip(quick, self._median_us(quick, runs, steps), strict=True)
        return [times[each.work] for each in runners]

    def compile(self, kernels: Sequence[Kernel]) -> Future[None]:
        return self._compilers.submit(backend_for(self._gpu.device).build, kernels)

    def measure(self, entry: Entry, forced: ForcedConfig, too_slow_us: float) -> Measurement:
        try:
            runner = self._forced(forced)
        except Exception as error:
            if not is_usable(self._gpu.device):
                raise
            return Measurement("error", detail=first_line(error))
        if runner.first_us > 2 * too_slow_us:
            return Measurement("pruned", runner.first_us)
        return Measurement("timed", self.times_us([runner], *_TRIAL)[0])

    def race(self, entry: Entry, finalists: Sequence[ForcedConfig]) -> Final:
        return Final(self.times_us(list(map(self._forced, finalists)), *_RACE), None, None)

    def _forced(self, forced: ForcedConfig) -> Runner:
        assert self.key
        return self.runner(self.winners | {self.key: forced.choice})

    def _prepared(self, choose: Callable[[Call], Choice]) -> Runner:
        steps: list[tuple[Call, Plan]] = []

        def planned(call: Call) -> Plan:
            steps.append((call, plan := call.plan(choose(call))))
            if not self._loaded.issuperset(plan.kernels):
                with self._gpu.lent():
                    plan.run  # noqa: B018 (It compiles the kernels.)
                self._loaded.update(plan.kernels)
            return plan

        def work() -> object:
            remaining = iter(steps)
            with planned_by(lambda _: next(remaining)[1]):
                return self._work()

        with self._gpu.held():
            with planned_by(planned):
                self._work()
            return Runner(work, steps, *self._median_us([work], 1, len(steps)))

    def _median_us(self, works: Sequence[timing.Work], runs: int, steps: int) -> list[float]:
        calls = min(steps, _MOST_QUEUED_CALLS)
        return timing.median_us(works, self._gpu.device, runs, warm_up=False, calls=calls)


def search(swept: SweptCall, device: torch.device, lock: Path, seconds: float) -> Record:
    """Searches each key of the call, and then races its default, dispatch and the winners."""
    deadline, entry = time.monotonic() + seconds, swept.entry()
    gpu = SharedGpu(device, lock)
    with ExitStack() as cleanup, torch.no_grad():
        # On Linux a thread has its own priority, so compiling gives way to timing.
        compilers = ThreadPoolExecutor(_COMPILER_THREADS, initializer=os.nice, initargs=(10,))
        cleanup.callback(compilers.shutdown, wait=False, cancel_futures=True)
        with gpu.held():
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            op, call = swept.on(device)
        timer = Timer(partial(OPERATIONS[op], *call.args, **call.kwargs), gpu, compilers)
        trials = _search_keys(timer, entry, gpu, deadline)
        defaults = {key: step.default() for key, step in timer.steps.items()}
        runners = {
            "default": timer.runner(defaults),
            "dispatched": timer.dispatched,
            "tuned": timer.runner(timer.winners),
        }
        times = timer.times_us(list(runners.values()), *_RACE)
    return {
        "name": entries.summary(entry),
        "family": swept.family,
        **{f"{way}_us": round(us, 2) for way, us in zip(runners, times, strict=True)},
        **{way: runner.label for way, runner in runners.items()},
        "source": timer.dispatched.steps[0][1].choice.source,
        "trials": trials,
        "gpu_seconds": round(gpu.seconds_held, 2),
    }


def _search_keys(timer: Timer, entry: Entry, gpu: SharedGpu, deadline: float) -> int:
    """Fills `timer.winners`, and returns the number of trials. The keys share what is left."""
    steps = [step for step in timer.steps.values() if len(step.choices()) > 1]
    trials, gpu_deadline = 0, gpu.seconds_held + _GPU_SECONDS

    def stop_after(gpu_seconds: float, trial: int, limit: int) -> None:
        if gpu.seconds_held > gpu_seconds:
            raise OutOfTime

    for number, step in enumerate(steps):
        now, share = time.monotonic(), 1 / (len(steps) - number)
        if number and (now > deadline or gpu.seconds_held > gpu_deadline):
            break
        timer.key = step.key
        tuning = KeyTuning(cast(WorkerClient, timer), entry, space_of(step), is_short=True)
        on_trial = partial(stop_after, gpu.seconds_held + share * (gpu_deadline - gpu.seconds_held))
        with suppress(OutOfTime):
            tuning.search_until(now + share * (deadline - now), on_trial)
        tuning.run_final()
        timer.winners[step.key] = tuning.fastest or step.choose()
        trials += tuning.result.trials.total()
    return trials
