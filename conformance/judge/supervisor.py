"""Judging solutions side by side, each in processes of its own, within limits."""

from __future__ import annotations

import math
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from conformance.engine.worker import Hung, Worker, WorkerLost
from conformance.judge import process
from conformance.judge.results import (
    BAD_PROBLEM,
    OF_SIZES,
    TOO_LARGE,
    Finding,
    Result,
    Settings,
    Task,
)
from conformance.judge.sizes import Cost

# On the CPU, about a second of the emulator's time for each call. A GPU starts at any size.
_BUDGETS = {
    "cpu": [Cost(1 << 19, 1 << 24), Cost(1 << 13, 1 << 18)],
    "cuda": [Cost(math.inf, math.inf), Cost(1 << 25, 1 << 40)],
}
# What the emulator is given to settle a failure that may be due to reduced sizes.
_SECOND_OPINION = Cost(1 << 23, 1 << 28)
_STAGES = ("plan", "load", "check_own_inputs", "check_other_workloads", "check_elsewhere")
# A stage has many calls, each with `timeout` to itself.
_TIMEOUTS_PER_STAGE = 10
_POLL_SECONDS = 0.05
_LOG_TAIL = 1 << 16
# Python's account of a fatal signal lists every frame, and every module that was loaded.
_NOT_THE_SOLUTIONS = re.compile(r'^Extension modules|File ".*(/conformance/|/lib/python|<string>)')


class _Seat(NamedTuple):
    """Only one solution at a time has its `turn` on a GPU, so that times mean something."""

    gpu: str | None
    turn: AbstractContextManager[Any]


class Supervisor:
    def __init__(self, settings: Settings, gpus: Sequence[str], jobs: int) -> None:
        self._settings, self._jobs = settings, jobs
        # Importing `cpp_extension` asks whether there is a GPU. Asking CUDA would spoil the forks.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        self._forker = Worker(process.__name__)
        self._is_closing = False
        seats = [_Seat(each, threading.Lock()) for each in gpus] or [_Seat(None, nullcontext())]
        self._seats: SimpleQueue[_Seat] = SimpleQueue()
        for number in range(jobs):
            self._seats.put(seats[number % len(seats)])

    def results(self, tasks: Sequence[Task]) -> Generator[tuple[Task, Result]]:
        """As they come. Closing the iterator ends every process."""
        pool = ThreadPoolExecutor(self._jobs)
        try:
            futures = {pool.submit(self._judge, each): each for each in tasks}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            self._is_closing = True
            pool.shutdown(cancel_futures=True)
            self._forker.close()

    def _judge(self, task: Task) -> Result:
        seat = self._seats.get()
        try:
            usual, smaller = _BUDGETS[self._settings.device]
            result = self._attempt(task, seat, usual)
            if result.has(TOO_LARGE):
                second = self._attempt(task, seat, smaller, unless_at=result.reduced)
                result = _after_two_tries(result, second)
            elif result.has(OF_SIZES) and self._settings.device == "cpu":
                second = self._attempt(task, seat, _SECOND_OPINION, unless_at=result.reduced)
                result = result if second.verdict == "unchecked" else second
            return result
        finally:
            self._seats.put(seat)

    def _attempt(self, task: Task, seat: _Seat, budget: Cost, unless_at: object = None) -> Result:
        settings, result = self._settings, Result(str(task.problem), str(task.solution))
        stages = (*_STAGES, "measure_speed") if settings.device == "cuda" else _STAGES
        with self._process(seat) as (worker, folder, guard):
            for stage in stages:
                with nullcontext() if stage in ("plan", "load") else seat.turn:
                    calls = 0 if stage == "load" else _TIMEOUTS_PER_STAGE
                    deadline = time.monotonic() + settings.build_timeout + calls * settings.timeout
                    timeout = None if stage == "plan" else settings.timeout
                    call = partial(worker.call, timeout=timeout, deadline=deadline)
                    try:
                        if stage == "plan":
                            call(process.begin, task, settings, budget, folder)
                        result = call(process.run_stage, stage)
                    except WorkerLost as lost:
                        is_late = time.monotonic() >= deadline
                        _record_loss(result, stage, self._loss(lost, guard, folder, is_late))
                        break
                    except Exception as error:  # It must not cost the other solutions.
                        trace = "\n".join(getattr(error, "__notes__", ()))
                        message = f"the judge itself raised {error!r}\n{trace}"
                        result.findings.append(Finding("unchecked", "judge", message))
                if stage == "plan" and result.reduced == unless_at:
                    result.findings.append(Finding("unchecked", TOO_LARGE, "no other sizes fit"))
                is_spoilt = result.has("crash") or result.has("memory")
                if is_spoilt or result.verdict not in ("right", "fragile"):
                    break
        return result

    def _loss(self, lost: WorkerLost, guard: _Guard, folder: Path, is_late: bool) -> Finding:
        if guard.is_over_limit:
            limit = f"{self._settings.memory_gib:g} GiB"
            return Finding("error", "memory limit", f"it took more than --memory allows, {limit}")
        if isinstance(lost, Hung):
            option = "--build-timeout" if is_late else "--timeout"
            return Finding("error", "hang", f"it did not return in the time that {option} allows")
        with (folder / process.LOG).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
            lines = log.read().decode(errors="replace").splitlines()
        output = "\n".join([x for x in lines if x and not _NOT_THE_SOLUTIONS.search(x)][-10:])
        return Finding("error", "crash", f"its process ended with {lost}\n{output}".strip())

    @contextmanager
    def _process(self, seat: _Seat) -> Iterator[tuple[Worker, Path, _Guard]]:
        worker = Worker(self._forker)
        with tempfile.TemporaryDirectory(prefix="judge-", ignore_cleanup_errors=True) as folder:
            try:
                leader = worker.call(process.isolate, seat.gpu, Path(folder))
                with _Guard(leader, self._settings.memory_gib, lambda: self._is_closing) as guard:
                    yield worker, Path(folder), guard
            finally:
                worker.close(grace=0)


class _Guard:
    """Ends a process's group: when it holds too much memory, on a signal to stop, and at the end.

    The emulator reserves far more address space than it uses, so `RLIMIT_AS` cannot do this.
    """

    def __init__(self, leader: int, gibibytes: float, must_stop: Callable[[], bool]) -> None:
        self._leader, self._must_stop = leader, must_stop
        self._most_pages = gibibytes * 2**30 / os.sysconf("SC_PAGE_SIZE")
        self._is_over, self.is_over_limit = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> _Guard:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        with suppress(OSError):  # It has ended.
            while not (self._is_over.wait(_POLL_SECONDS) or self._must_stop()):
                _, resident, shared, *_ = Path(f"/proc/{self._leader}/statm").read_text().split()
                if int(resident) - int(shared) > self._most_pages:
                    self.is_over_limit = True
                    break
        with suppress(OSError):
            os.killpg(self._leader, signal.SIGKILL)


def _record_loss(result: Result, stage: str, loss: Finding) -> None:
    is_of_limits = loss.kind != "crash"
    if stage == "plan":
        result.findings.append(
            Finding("unchecked", BAD_PROBLEM, f"{result.problem}: {loss.message}")
        )
    elif stage == "load" and is_of_limits and result.reduced:
        hint = "Its top level may run a kernel at the problem's own sizes, which takes a GPU."
        result.findings.append(Finding("unchecked", loss.kind, f"{loss.message}\n{hint}"))
    elif stage == "load":
        result.findings.append(loss)
    elif stage == "check_own_inputs" and is_of_limits:
        result.findings.append(Finding("unchecked", TOO_LARGE, loss.message, loss.kind))
    elif stage == "check_own_inputs":
        result.findings.append(result.doubting(loss))
    elif is_of_limits:
        result.notes.append(f"It passed on its own inputs, but in later cases {loss.message}.")
    elif stage == "check_elsewhere":
        result.findings.append(Finding("fragile", loss.kind, loss.message, "on other inputs"))
    else:
        result.findings.append(loss)


def _after_two_tries(first: Result, second: Result) -> Result:
    """A solution that exceeds a limit at small sizes too is at fault, and not merely slow."""
    excess = next(each for each in first.findings if each.kind == TOO_LARGE)
    if not second.has(TOO_LARGE):
        second.notes.append(f"At larger sizes, {excess.message}.")
        return second
    if excess.case in ("hang", "memory limit"):
        first.findings = [first.doubting(Finding("error", excess.case, excess.message))]
    return first
