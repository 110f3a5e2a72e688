"""Seeing the launches of users' kernels, as a judge of who computed a result must."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Launched(NamedTuple):
    """Ranges of addresses in tensors' own memory. Each spans all that was touched in one buffer.

    Only the emulator knows them. On a GPU both are None.
    """

    name: str
    read: list[range] | None = None
    written: list[range] | None = None


observers: list[Callable[[Launched], None]] = []


@contextmanager
def observing_launches(observer: Callable[[Launched], None]) -> Iterator[None]:
    """It is called after each launch that succeeds, in the thread that launched."""
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def report_launch(launch: Launched) -> None:
    for observer in list(observers):  # Another thread may stop observing meanwhile.
        observer(launch)
