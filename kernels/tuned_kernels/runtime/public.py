"""The public operations: the functions that specs, workloads and benchmarks call by name."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

HOME = "tuned_kernels"
OPERATIONS: dict[str, Callable[..., Any]] = {}

# Each is told of every call that a user makes, in any thread, once the call has returned.
Observer = Callable[[str, Callable[..., Any], tuple[Any, ...], Mapping[str, Any]], None]
observers: list[Observer] = []

_thread = threading.local()


def operation(
    function: Callable[Parameters, Result], namespace: str = ""
) -> Callable[Parameters, Result]:
    """Declares a public operation, which runs one `Op` or is composed of several."""
    name = f"{namespace}.{function.__name__}".lstrip(".")

    @wraps(function)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if observers:
            return observed(name, function, function, args, kwargs)
        return function(*args, **kwargs)

    OPERATIONS[name] = public
    return public


class Namespace:
    """Declares operations that users reach through a subpackage, as they do `linalg.inv`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def operation(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        return operation(function, self.name)


def observed(
    name: str,
    declared: Callable[..., Any],
    run: Callable[..., Result],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Result:
    """Runs a call and tells the observers, unless it is a part of another operation."""
    if getattr(_thread, "is_inside", False):
        return run(*args, **kwargs)
    _thread.is_inside = True
    try:
        result = run(*args, **kwargs)
    finally:
        _thread.is_inside = False
    for observe in tuple(observers):
        observe(name, declared, args, kwargs)
    return result
