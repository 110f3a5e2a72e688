"""One GPU as the tuner drives it: a worker that checks and times, and threads that compile."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from conformance.isolation import Crashed, Hung, Worker
from conformance.steering import Forced
from tuned_kernels.runtime.backend import core_count
from tuned_kernels.runtime.cuda import nvrtc
from tuned_kernels.runtime.emulator import compiler
from tuned_kernels.runtime.sources import Kernel
from tuned_kernels.runtime.workload import Entry
from tuner import rig
from tuner.rig import Final, Look, Space, Verdict
from tuning_db.rows import Gpu

# What it takes for the worker to give up its GPU, and for Python to unload torch.
_EXIT_SECONDS = 3.0


class OutOfTime(Exception):
    """The budget is spent, or the user has interrupted."""


@dataclass
class Clock:
    """Work is planned to finish by `end`, and is cut off at `cutoff`."""

    end: float
    cutoff: float

    @classmethod
    def for_budget(cls, start: float, seconds: float) -> Clock:
        end = start + seconds - min(_EXIT_SECONDS, 0.08 * seconds)
        return cls(end, end + 0.04 * seconds)

    @property
    def remaining(self) -> float:
        return self.end - time.monotonic()

    def stop(self) -> None:
        self.end = self.cutoff = time.monotonic()


class Station:
    """`lost_seconds` counts the time that crashes and hangs have cost."""

    def __init__(
        self, worker: Worker, target: str | None, device: torch.device, clock: Clock, timeout: float
    ) -> None:
        self.device, self.lost_seconds = device, 0.0
        self._worker, self._target, self._clock, self._timeout = worker, target, clock, timeout
        # Compiling here keeps the worker's interpreter free while it times.
        self._compilers = ThreadPoolExecutor(max(core_count() - 1, 1))
        self._opened: Entry | None = None

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        self._worker.close(grace=0)  # It holds nothing to save, and a tidy exit takes seconds.

    def compile(self, kernels: Sequence[Kernel], gpu: Gpu) -> Future[None]:
        """Starts to fill the disk cache, where the worker will find the kernels."""
        if self.device.type == "cuda":
            return self._compilers.submit(nvrtc.build, kernels, nvrtc.target_for(gpu.arch))
        return self._compilers.submit(compiler.build, kernels)

    def look(self, entry: Entry) -> tuple[Look | None, bool]:
        return self._call("look", entry)

    def open(self, entry: Entry) -> list[Space]:
        self._opened = None
        spaces: list[Space] = self._call("open", entry)
        self._opened = entry
        return spaces

    def edges(self, entry: Entry) -> tuple[list[Entry], list[Entry] | None]:
        return self._call("edges", entry)

    def measure(self, entry: Entry, forced: Forced, too_slow_us: float) -> Verdict:
        self._reopen(entry)
        return self._risk("measure", entry, forced, too_slow_us)

    def confirm(self, entry: Entry, forced: Forced) -> Verdict:
        """A large entry's reference may take long, which is no hang of the candidate's."""
        self._opened = None  # The worker may give up its entry's tensors to make room.
        ready = self._risk("prepare", entry, timeout=math.inf)
        return self._risk("confirm", entry, forced) if ready.status == "timed" else ready

    def race(self, entry: Entry, finalists: Sequence[Forced], with_peer: bool = True) -> Final:
        self._reopen(entry)
        timeout = self._timeout * (len(finalists) + 1)
        return self._call("race", entry, finalists, with_peer, timeout=timeout)

    def _reopen(self, entry: Entry) -> None:
        """A new worker builds its tensors again, which is not a candidate's time."""
        if self._opened != entry:
            started = time.monotonic()
            self.open(entry)
            self.lost_seconds += time.monotonic() - started

    def _risk(self, method: str, *args: object, timeout: float | None = None) -> Verdict:
        started = time.monotonic()
        try:
            verdict: Verdict = self._call(method, *args, timeout=timeout or self._timeout)
            if verdict.status != "illegal access":
                return verdict
            self._worker.retire()
        except Crashed as crash:
            verdict = Verdict("crash", detail=str(crash))
        except Hung as hang:
            verdict = Verdict("hang", detail=str(hang))
        self._opened = None
        self.lost_seconds += time.monotonic() - started
        return verdict

    def _call(self, method: str, *args: object, timeout: float = math.inf) -> Any:
        left = self._clock.cutoff - time.monotonic()
        if left <= 0:
            raise OutOfTime
        try:
            limit = min(timeout, left, 86_400)
            return self._worker.call(
                rig.serve, self._target, self.device, method, *args, timeout=limit
            )
        except (Crashed, Hung):
            self._opened = None
            if time.monotonic() >= self._clock.cutoff:
                raise OutOfTime from None
            raise
