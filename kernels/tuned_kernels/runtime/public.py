"""The public operations: the functions that specs, workloads and benchmarks call by name."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_compiling

from tuned_kernels import _torch_compat as compat

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

HOME = "tuned_kernels"
OPERATIONS: dict[str, Callable[..., Any]] = {}
_namesakes: dict[str, set[str]] = {}
# While a call is traced, one of these is asked first, and returns None to let the call go on.
# They are for the operations that read data back, which a tracer does not have.
STAND_INS: dict[str, Callable[..., Any]] = {}

# Each is told of every call that a user makes, in any thread, once the call has returned.
Observer = Callable[[str, Callable[..., Any], tuple[Any, ...], Mapping[str, Any]], None]
observers: list[Observer] = []

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


class _Thread(threading.local):
    is_inside = False  # Of an operation that is being observed.
    call: Arguments | None = None  # What the observers will be told of it.
    is_traced = False  # PyTorch 2.11 does not count a call on fake tensors as compiling.


_thread = _Thread()
# Where torch.compile gives up on a function, it still compiles each one that is called from it.
_compiles_frames: Callable[[], object] = compat.get_eval_frame_callback


def operation(
    function: Callable[Parameters, Result],
    namespace: str = "",
    *,
    is_traceable: bool = True,
    full_name: str = "",
) -> Callable[Parameters, Result]:
    """Declares a public operation, which runs one `Op` or is composed of several.

    Users' operations may share a name. Each then has a `full_name`, such as "scale/1f2e3d4c5b6a".
    """
    name = full_name or f"{namespace}.{function.__name__}".lstrip(".")

    @wraps(function)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if (is_traced := is_compiling() or _thread.is_traced) or _compiles_frames():
            # Importing it loads torch's compiler, which takes seconds.
            from tuned_kernels.runtime.planning.dynamo import traced, untraced

            return (traced if is_traced and is_traceable else untraced)(name, *args, **kwargs)
        if observers:
            return observed(name, function, function, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile keeps a few graphs for each code object, and all operations would share these.
    public.__code__ = public.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    OPERATIONS[name] = public
    if full_name:
        _namesakes.setdefault(function.__name__, set()).add(full_name)
    return public


def short_name(name: str) -> str:
    """What a workload calls an operation: by its full name only if another shares its name."""
    plain = name.partition("/")[0]
    return plain if len(_namesakes.get(plain, ())) == 1 else name


def is_operation(function: object, name: str) -> bool:
    """Whether `function` was declared under this name, which may have passed to another since."""
    return any(function is OPERATIONS.get(each) for each in (name, *_namesakes.get(name, ())))


class Namespace:
    """Declares operations that users reach through a subpackage, as they do `linalg.inv`."""

    def __init__(self, name: str, *, is_traceable: bool = True) -> None:
        self.name, self.is_traceable = name, is_traceable

    def operation(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        return operation(function, self.name, is_traceable=self.is_traceable)


def never_compiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what torch calls back between graphs. `torch.compiler.disable` would cost each call."""
    skip = compat.FrameAction.SKIP
    compat.set_code_exec_strategy(function.__code__, compat.FrameExecStrategy(skip, skip))
    return function


@contextmanager
def being_traced() -> Iterator[None]:
    """The operations that a traced one calls are traced too."""
    was_traced, _thread.is_traced = _thread.is_traced, True
    try:
        yield
    finally:
        _thread.is_traced = was_traced


def observed(
    name: str,
    declared: Callable[..., Any],
    run: Callable[..., Result],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Result:
    """Runs a call and tells the observers, unless it is a part of another operation."""
    if _thread.is_inside:
        return run(*args, **kwargs)
    outer, _thread.call = _thread.call, (args, kwargs)
    _thread.is_inside = True
    try:
        result = run(*args, **kwargs)
    finally:
        call, _thread.call, _thread.is_inside = _thread.call, outer, False
    if call:
        announce(name, declared, *call)
    return result


def announce(
    name: str, declared: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    # Under `enable`, an observer's own torch calls are operations too. It is not told of them.
    if not _thread.is_inside:
        with unobserved():
            for observe in tuple(observers):
                observe(short_name(name), declared, args, kwargs)


@contextmanager
def unobserved() -> Iterator[None]:
    """This thread's calls within the block are not the program's own."""
    was_inside, _thread.is_inside = _thread.is_inside, True
    try:
        yield
    finally:
        _thread.is_inside = was_inside


@contextmanager
def restated(change: Callable[[Arguments], Arguments | None]) -> Iterator[None]:
    """For autocast and autograd, under which a call does other work than its arguments say.

    Observers are told of the call as `change` makes it, if at all, and of those within the block.
    """
    was_inside, _thread.is_inside = _thread.is_inside, False
    try:
        yield
    finally:
        _thread.is_inside = was_inside
    if was_inside and _thread.call:
        _thread.call = change(_thread.call)
