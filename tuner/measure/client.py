"""The main process's side of one GPU's workers: one that times, and others that check."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from conformance.engine.forcing import ForcedConfig
from conformance.engine.worker import Crashed, Hung, Worker
from tuned_kernels.runtime.backends.building import core_count
from tuned_kernels.runtime.backends.cuda import nvrtc, requirements
from tuned_kernels.runtime.backends.emulator import compiler
from tuned_kernels.runtime.sources import Kernel
from tuned_kernels.tuning.workload import Entry
from tuner.measure import worker as timing_worker
from tuner.measure.checker import Checker
from tuner.measure.clock import Clock
from tuner.measure.gpu_lock import GpuLock
from tuner.measure.worker import Final, KeyInfo, Measurement, Nearby, Space
from tuner.workloads.catalog import Target

_MOST_CHECKERS = 12
# Each has a CUDA context of its own, which should take a small part of the GPU.
_GPU_BYTES_PER_CHECKER = 6 << 30


class WorkerClient:
    """Its workers share the imports of `worker`. `lost_seconds` are what crashes and hangs cost."""

    def __init__(
        self,
        worker: Worker,
        target: Target | None,
        device: torch.device,
        clock: Clock,
        timeout: float,
    ) -> None:
        self.device, self.target, self.lost_seconds = device, target, 0.0
        self._worker, self._clock, self._timeout = Worker(worker), clock, timeout
        # Compiling here keeps the worker's interpreter free while it times.
        self._compilers = ThreadPoolExecutor(max(core_count() - 1, 1))
        self._cores = threading.Semaphore(core_count())
        self._opened: Entry | None = None
        self._gpu = GpuLock()
        # The checkers share the cores, where torch's spinning threads would hold each other up.
        one_thread = partial(torch.set_num_threads, 1)
        checkers = [Worker(worker, one_thread) for _ in range(_checker_count(device))]
        self.checker = Checker(checkers, device, self._gpu, self.compile, clock, timeout)

    def close(self) -> None:
        self.checker.close()
        self._compilers.shutdown(wait=False, cancel_futures=True)
        self._worker.close(grace=0)  # It holds nothing to save, and a tidy exit takes seconds.

    def compile(self, kernels: Sequence[Kernel]) -> Future[None]:
        """Starts to fill the disk cache, where the worker will find the kernels."""
        if self.device.type == "cuda" and kernels:  # A user's launcher needs no NVRTC.
            return self._compilers.submit(self._build, kernels, requirements.target_of(self.device))
        return self._compilers.submit(compiler.build, kernels)

    def _build(self, kernels: Sequence[Kernel], target: str) -> None:
        """A check's batch can take many seconds, and the run's end must not wait for it.

        Each batch has its own threads, and they share the cores. In one queue, the search's next
        kernel would wait for all of a check's.
        """

        def build(kernel: Kernel) -> None:
            with self._cores:
                if time.monotonic() < self._clock.cutoff:
                    nvrtc.load(kernel, target)

        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(build, dict.fromkeys(kernels)))

    def compile_ahead(self, entry: Entry, choices: int) -> list[Future[None]]:
        """Starts on the kernels of an entry's first so many choices."""
        return list(map(self.compile, self._call("first_kernels", entry, choices)))

    def compile_for(self, calls: Sequence[Entry], forced: ForcedConfig) -> Future[None]:
        """Starts on the kernels that a candidate of ours needs for these calls."""
        return self.compile(self._call("kernels_of", calls, forced))

    def compile_launches(self, calls: Sequence[Entry], forced: ForcedConfig) -> None:
        """The same for a launcher's. The worker waits for these when it comes to the candidate."""
        if calls and self.device.type == "cuda" and core_count() > 1:
            self._risk("compile_launches", calls, forced)

    def glance(self, entry: Entry) -> Measurement:
        self._opened = None
        with self._gpu.alone():
            return self._risk("glance", entry)

    def key_info(self, entry: Entry) -> tuple[KeyInfo | None, bool]:
        return self._call("key_info", entry)

    def open(self, entry: Entry) -> list[Space]:
        self._opened = None
        spaces: list[Space] = self._call("open", entry)
        self._opened = entry
        return spaces

    def nearby(self, entry: Entry) -> tuple[list[Nearby], list[Nearby] | None]:
        return self._call("nearby", entry)

    def measure(self, entry: Entry, forced: ForcedConfig, too_slow_us: float) -> Measurement:
        self._reopen(entry)
        if (admitted := self._risk("admit", entry, forced)).status != "timed":
            return admitted
        with self._gpu.alone():
            return self._risk("measure", entry, too_slow_us)

    def confirm(self, nearby: Nearby, forced: ForcedConfig) -> Measurement:
        self._opened = None  # The worker gives up its entry's tensors.
        return self._risk("confirm", nearby, forced)

    def race(self, entry: Entry, finalists: Sequence[ForcedConfig]) -> Final:
        self._reopen(entry)
        timeout = self._timeout * (len(finalists) + 1)
        with self._gpu.alone():
            return self._call("race", entry, finalists, timeout=timeout)

    def free_memory(self) -> None:
        self._opened = None
        if self.device.type == "cuda":
            self._call("free_memory")

    def _reopen(self, entry: Entry) -> None:
        """A new worker builds its tensors again, which is not a candidate's time."""
        if self._opened != entry:
            started = time.monotonic()
            self.open(entry)
            self.lost_seconds += time.monotonic() - started

    def _risk(self, method: str, *args: object) -> Measurement:
        started = time.monotonic()
        try:
            measurement: Measurement = self._call(method, *args, timeout=self._timeout)
            if measurement.status != "illegal access":
                return measurement
            self._worker.retire()
        except Crashed as crash:
            measurement = Measurement("crash", detail=str(crash))
        except Hung as hang:
            measurement = Measurement("hang", detail=str(hang))
        self._opened = None
        self.lost_seconds += time.monotonic() - started
        return measurement

    def _call(self, method: str, *args: object, timeout: float | None = None) -> Any:
        self._clock.raise_if_cut_off()
        question = self.target, self.device, method, *args
        try:
            with self._gpu.shared():
                return self._worker.call(
                    timing_worker.serve, *question, timeout=timeout, deadline=self._clock.cutoff
                )
        except (Crashed, Hung):
            self._opened = None
            self._clock.raise_if_cut_off()
            raise


def _checker_count(device: torch.device) -> int:
    most = _MOST_CHECKERS
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        most = min(most, memory // _GPU_BYTES_PER_CHECKER)
    return max(min(3 * core_count() // 4, most), 2)
