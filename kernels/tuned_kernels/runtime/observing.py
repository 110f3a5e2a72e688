"""Telling observers, such as `record`, of the calls that a program makes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from tuned_kernels.runtime.registry import short_name

Result = TypeVar("Result")

# Each is told of every call that a user makes, in any thread, once the call has returned.
Observer = Callable[[str, Callable[..., Any], tuple[Any, ...], Mapping[str, Any]], None]
observers: list[Observer] = []
Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


class _Thread(threading.local):
    is_inside = False  # Of an operation that is being observed.
    call: Arguments | None = None  # What the observers will be told of it.
    is_traced = False  # PyTorch 2.11 does not count a call on fake tensors as compiling.


this_thread = _Thread()


@contextmanager
def being_traced() -> Iterator[None]:
    """The operations that a traced one calls are traced too."""
    was_traced, this_thread.is_traced = this_thread.is_traced, True
    try:
        yield
    finally:
        this_thread.is_traced = was_traced


def observed(
    name: str,
    declared: Callable[..., Any],
    run: Callable[..., Result],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Result:
    """Runs a call and tells the observers, unless it is a part of another operation."""
    if this_thread.is_inside:
        return run(*args, **kwargs)
    outer, this_thread.call = this_thread.call, (args, kwargs)
    this_thread.is_inside = True
    try:
        result = run(*args, **kwargs)
    finally:
        call, this_thread.call, this_thread.is_inside = this_thread.call, outer, False
    if call:
        announce(name, declared, *call)
    return result


def announce(
    name: str, declared: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    # Under `enable`, an observer's own torch calls are operations too. It is not told of them.
    if not this_thread.is_inside:
        with unobserved():
            for observe in tuple(observers):
                observe(short_name(name), declared, args, kwargs)


@contextmanager
def unobserved() -> Iterator[None]:
    """This thread's calls within the block are not the program's own."""
    was_inside, this_thread.is_inside = this_thread.is_inside, True
    try:
        yield
    finally:
        this_thread.is_inside = was_inside


@contextmanager
def restated(change: Callable[[Arguments], Arguments | None]) -> Iterator[None]:
    """For autocast and autograd, under which a call does other work than its arguments say.

    Observers are told of the call as `change` makes it, if at all, and of those within the block.
    """
    was_inside, this_thread.is_inside = this_thread.is_inside, False
    try:
        yield
    finally:
        this_thread.is_inside = was_inside
    if was_inside and this_thread.call:
        this_thread.call = change(this_thread.call)
