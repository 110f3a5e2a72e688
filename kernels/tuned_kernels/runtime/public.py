"""Declaring a public operation: the function that users call."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.compiler import is_compiling

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.observing import observed, observers, this_thread
from tuned_kernels.runtime.registry import register

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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
        if (is_traced := is_compiling() or this_thread.is_traced) or _compiles_frames():
            # Importing it loads torch's compiler, which takes seconds.
            from tuned_kernels.runtime.planning.dynamo import traced, untraced

            return (traced if is_traced and is_traceable else untraced)(name, *args, **kwargs)
        if observers:
            return observed(name, function, function, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile keeps a few graphs for each code object, and all operations would share these.
    public.__code__ = public.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    register(name, public)
    return public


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
