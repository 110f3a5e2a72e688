"""Taking turns on a device: checks share it, and a timing has it alone."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class GpuLock:
    """A thread that waits to be alone goes before those that would share."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._changed = threading.Condition()
        self._sharers = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._turn, self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within the block, this thread may take `shared` too."""
        with self._turn:
            with self._changed:
                self._changed.wait_for(lambda: not self._sharers)
            yield
