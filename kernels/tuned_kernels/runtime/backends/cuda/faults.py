"""How a kernel's fault, such as a bad index, reaches the program that runs on a GPU.

A call returns before its kernel runs, and torch may copy the result to the host without telling us.
So a kernel that records a fault then stops the stream, as PyTorch's device assert does. Only a call
that waits for its kernel survives: it has a record of its own thread's, which stops nothing.
"""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.faults import FaultRecord

_ADVICE = (
    "The kernel stopped the GPU, so every later CUDA call of this process fails. With "
    "KERNELS_SYNC=1, the call that meets such a value raises this error and the process can go on."
)
_POLL_SECONDS = 0.2
_AFTER_OTHER_FINALIZERS = -1000


class StoppingFault:
    """One GPU's record for launches that nothing waits for. `wait` waits for that GPU.

    Torch knows only that a launch failed, so the op and the index are also printed.
    """

    def __init__(self, record: FaultRecord, wait: Callable[[], object]) -> None:
        self.record, self._wait = record, wait
        record.stops = 1
        self._was_raised = self._was_printed = self._is_watched = False
        self._lock = threading.Lock()

    def raise_if_recorded(self) -> None:
        """The fault is never cleared: like the CUDA error, it is raised in every thread."""
        if self.record.ready:
            self._was_raised = True
            error = self.record.error()
            error.add_note(_ADVICE)
            raise error

    def watch(self) -> None:
        """Called for each plan whose kernels can record a fault."""
        with self._lock:
            if self._is_watched:
                return
            self._is_watched = True
        threading.Thread(target=self._poll, name="tuned_kernels faults", daemon=True).start()
        atexit.register(self._at_exit, os.getpid(), _fail_after_shutdown)
        if multiprocessing.parent_process():  # A forked worker ends without running `atexit`.
            multiprocessing.util.Finalize(
                None, self._at_exit, (os.getpid(), _fail_now), exitpriority=_AFTER_OTHER_FINALIZERS
            )

    def _poll(self) -> None:
        while not self.record.ready:
            time.sleep(_POLL_SECONDS)
        self._print()

    def _print(self) -> None:
        with self._lock:
            if not self._was_printed:
                self._was_printed, error = True, self.record.error()
                text = f"tuned_kernels: {type(error).__name__}: {error}\n{_ADVICE}"
                print(text, file=sys.stderr, flush=True)

    def _at_exit(self, owner: int, fail: Callable[[], None]) -> None:
        if os.getpid() != owner:
            return
        with suppress(RuntimeError):
            self._wait()
        if self.record.ready and not self._was_raised:
            self._print()
            fail()


def _fail_after_shutdown() -> None:
    """Sets the exit status to 1, but only once Python has closed the program's files."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _fail_now() -> None:
    sys.stdout.flush()
    os._exit(1)


class _AwaitedFault(threading.local):
    """This thread's record, for launches that it waits for."""

    _memory: torch.Tensor | None = None
    _record: FaultRecord
    _gpu: int | None = None  # The one whose kernel may yet write to the record.
    _mark: torch.Event | None = None  # Where in the stream that kernel ends, if others follow it.

    def address_for_launch(self, gpu: int) -> int:
        if self._memory is None:
            with compat.disable_current_modes():
                size = ctypes.sizeof(FaultRecord)
                self._memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._record = FaultRecord.from_address(self._memory.data_ptr())
        self._gpu, self._mark = gpu, None
        return ctypes.addressof(self._record)

    def mark(self) -> None:
        """Says that the launches so far are all that `wait` must wait for."""
        if self._gpu is not None and not torch.cuda.is_current_stream_capturing():
            self._mark = torch.accelerator.current_stream(self._gpu).record_event()

    def wait(self) -> None:
        """Waits for this thread's last launch, if it has the record, and raises what it left."""
        if (gpu := self._gpu) is not None:
            self._gpu = None
            (self._mark or torch.accelerator.current_stream(gpu)).synchronize()
            if self._record.ready:
                raise self._record.take()


awaited_fault = _AwaitedFault()
