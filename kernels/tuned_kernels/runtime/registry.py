"""Every public operation, by the name that specs, workloads and benchmarks call it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

HOME = "tuned_kernels"
OPERATIONS: dict[str, Callable[..., Any]] = {}
_namesakes: dict[str, set[str]] = {}
# While a call is traced, one of these is asked first, and returns None to let the call go on.
# They are for the operations that read data back, which a tracer does not have.
STAND_INS: dict[str, Callable[..., Any]] = {}


def register(name: str, function: Callable[..., Any]) -> None:
    OPERATIONS[name] = function
    if "/" in name:
        _namesakes.setdefault(name.partition("/")[0], set()).add(name)


def short_name(name: str) -> str:
    """What a workload calls an operation: by its full name only if another shares its name."""
    plain = name.partition("/")[0]
    return plain if len(_namesakes.get(plain, ())) == 1 else name


def is_operation(function: object, name: str) -> bool:
    """Whether `function` was declared under this name, which may have passed to another since."""
    return any(function is OPERATIONS.get(each) for each in (name, *_namesakes.get(name, ())))
