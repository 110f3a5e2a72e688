"""`torch.cuda` for users' code: one emulated card, whose streams remember who waited for them."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from conformance.judge.problem import is_users
from tuned_kernels.raw.emulator.launching import emulated_card


class Stream:
    """Work runs at once. A stream is `unjoined` from a launch on it until something waits."""

    cuda_stream = ptr = 0
    entered: list[Stream] = []
    unjoined: set[Stream] = set()

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Stream:
        self.entered.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.entered.pop()

    def synchronize(self) -> None:
        self.unjoined.discard(self)

    def wait_stream(self, other: Stream) -> None:
        if other in self.unjoined:
            other.synchronize()
            self.note_work()

    def wait_event(self, event: Event) -> None:
        self.wait_stream(event.stream)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def note_work(self) -> None:
        if self is not _DEFAULT:
            self.unjoined.add(self)


_DEFAULT = Stream()


def current_stream(device: object = None) -> Stream:
    return Stream.entered[-1] if Stream.entered else _DEFAULT


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.stream, self._seconds = _DEFAULT, 0.0

    def record(self, stream: Stream | None = None) -> None:
        self.stream, self._seconds = stream or current_stream(), time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return 1e3 * (end._seconds - self._seconds)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        self.stream.synchronize()


def install() -> None:
    """For the rest of this process."""
    card = emulated_card()
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        warp_size=32,
    )
    answers = {
        **{"is_available": True, "device_count": 1, "current_device": 0, "set_device": None},
        **{"default_stream": _DEFAULT, "device": nullcontext(), "device_of": nullcontext()},
        **{"get_device_name": card.name, "get_device_properties": properties},
        **{"get_device_capability": (major, minor), "is_current_stream_capturing": False},
    }
    functions: dict[str, Callable[..., Any]] = {
        **{name: _always(each) for name, each in answers.items()},
        "synchronize": _synchronize,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": current_stream,
    }
    for name, function in functions.items():
        setattr(torch.cuda, name, _for_users(function, getattr(torch.cuda, name)))
    vars(torch.cuda).update(Stream=Stream, Event=Event)


def _synchronize(device: object = None) -> None:
    Stream.unjoined.clear()


def _always(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


def _for_users(theirs: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (theirs if is_users(sys._getframe(1)) else real)(*args, **kwargs)

    return chosen
