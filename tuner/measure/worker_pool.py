"""Worker processes that prepare measurements side by side, and take turns on one GPU."""

from __future__ import annotations

import fcntl
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TextIO, TypeVar

import torch

from conformance.engine.worker import Worker
from conformance.measuring import timing

Task = TypeVar("Task")

# Each worker has a CUDA context of its own, which should take a small part of the GPU.
_GPU_BYTES_PER_WORKER = 5 << 30


class WorkerPool:
    """Its workers have imported the module `preload`. `lock` is for their `GpuTurns`."""

    def __init__(self, preload: str, device: torch.device, most: int) -> None:
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            most = min(most, memory // _GPU_BYTES_PER_WORKER)
        self._cleanup = ExitStack()
        self.lock = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "gpu"
        parent = self._cleanup.enter_context(closing(Worker(preload)))
        self.workers = [Worker(parent, partial(_set_up, device)) for _ in range(max(most, 1))]
        for worker in self.workers:
            self._cleanup.callback(worker.close, grace=0)

    def close(self) -> None:
        self._cleanup.close()

    def drain(self, tasks: deque[Task], run: Callable[[Worker, Task], object]) -> None:
        """Calls `run` for each task in order, with a worker that is free."""

        def serve(worker: Worker) -> None:
            while True:
                try:
                    task = tasks.popleft()
                except IndexError:
                    return
                run(worker, task)

        threads = ThreadPoolExecutor(len(self.workers))
        try:
            list(threads.map(serve, self.workers))
        finally:  # After Ctrl-C no task begins, and `close` ends those that have.
            tasks.clear()
            threads.shutdown(wait=False)


class GpuTurns:
    """One process at a time has the GPU, by a lock on a file. A process that dies gives it up."""

    def __init__(self, lock: Path) -> None:
        self._file = _opened(lock)

    def take(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def give(self) -> None:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Within `held`, for work of the host's alone."""
        self.give()
        try:
            yield
        finally:
            self.take()


@cache
def _opened(lock: Path) -> TextIO:
    return lock.open("a")


def _set_up(device: torch.device) -> None:
    """Loads NVIDIA's libraries now, and not while other workers wait for the GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        x = torch.eye(8, device=device)
        torch.linalg.eigh(torch.linalg.cholesky(x @ x))
        torch.fft.fft(torch.conv2d(x[None, None], x[None, None], padding=1))
        timing.median_us([x.neg], device, 1)
