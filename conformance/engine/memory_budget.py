"""Sharing a GPU's memory between parallel test processes, whose cases may take many gigabytes."""

from __future__ import annotations

import fcntl
import gc
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from conformance.engine.guarded_memory import footprint, is_far
from conformance.recipes import Recipe

_GIBIBYTE = 1 << 30
# The rest is for each process's context, and for the small cases, which reserve nothing.
_SHARED_PART = 0.7
_POLL_SECONDS = 0.005


def has_siblings() -> bool:
    return "PYTEST_XDIST_WORKER" in os.environ


def gibibytes(recipes: Iterable[Recipe]) -> int:
    """Rounded down, so that it is 0 for a case that is not large."""
    return sum(map(footprint, recipes)) // _GIBIBYTE


def release_memory() -> None:
    """Gives a GPU's memory back to other processes."""
    gc.collect()  # Tracebacks and torch's pytrees leave cycles, which hold a case's tensors.
    torch.cuda.empty_cache()


@contextmanager
def within_memory_budget(recipes: Sequence[Recipe], device: torch.device) -> Iterator[None]:
    """Among parallel workers, a large case waits until it fits, and gives its memory back."""
    size = gibibytes(recipes)
    if device.type != "cuda" or not size or not has_siblings():
        yield
        return
    capacity = int(_SHARED_PART * torch.cuda.get_device_properties(device).total_memory / _GIBIBYTE)
    # A far tensor has few elements. A dense one's results and references take an unknown amount.
    is_dense = gibibytes(each for each in recipes if not is_far(each)) > 0
    ledger = Path(tempfile.gettempdir(), f"tuned-kernels-{os.getuid()}-{device.index}.lock")
    with reserved(ledger, capacity if is_dense else size, capacity):
        try:
            yield
        finally:
            with suppress(RuntimeError):
                torch.cuda.empty_cache()
                if torch.cuda.memory_allocated(device) >= _GIBIBYTE:
                    release_memory()


@contextmanager
def reserved(ledger: Path, units: int, capacity: int) -> Iterator[None]:
    """Holds `units` of `capacity`, or all of it if that is less, against other processes.

    A unit is a locked byte of `ledger`, so the system frees those of a process that crashes.
    """
    units = min(units, capacity)
    file = os.open(ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        # One seeks at a time, or small requests could pass a large one for ever.
        fcntl.lockf(file, fcntl.LOCK_EX, 1, capacity)
        while not any(_take(file, start, units) for start in range(capacity - units + 1)):
            time.sleep(_POLL_SECONDS)
        fcntl.lockf(file, fcntl.LOCK_UN, 1, capacity)
        yield
    finally:
        os.close(file)


def _take(file: int, start: int, length: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True
