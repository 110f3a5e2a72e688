"""Declaring a public operation: the function that users call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from operator import methodcaller
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from torch.compiler import is_compiling

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.fake import Fake
from tuned_kernels.runtime.gradient import DeclaredGradient, NoRules
from tuned_kernels.runtime.observing import observed, observers, this_thread
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.operands import Deferred, NotYetComputed
from tuned_kernels.runtime.registry import Declared, register
from tuned_kernels.runtime.route import Aten, DeclaredRoutes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


# Where torch.compile gives up on a function, it still compiles each one that is called from it.
_compiles_frames: Callable[[], object] = compat.get_eval_frame_callback


class Options(TypedDict, total=False):
    """What an operation declares beside its function.

    gradient: that of the op of the same name, or a dict by op, such as {"max/whole": ...}.
    aten: the ops of PyTorch's that `enable` replaces with this one.
    fake: needed only if the operation reads data back.
    is_internal: only autograd or `enable` calls it, so the package does not export it.
    full_name: users' operations may share a name. Each then has one like "scale/1f2e3d4c5b6a".
    """

    gradient: DeclaredGradient | dict[str, DeclaredGradient]
    aten: DeclaredRoutes
    fake: Fake
    is_internal: bool
    full_name: str


class _Decorator(Protocol):
    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]: ...


class Namespace:
    """Declares operations that users reach through a subpackage, as they do `linalg.inv`."""

    def __init__(self, name: str, *, is_traceable: bool = True) -> None:
        self.name, self.is_traceable = name, is_traceable

    @overload
    def operation(
        self, function: Callable[Parameters, Result], /, **options: Unpack[Options]
    ) -> Callable[Parameters, Result]: ...
    @overload
    def operation(self, /, **options: Unpack[Options]) -> _Decorator: ...
    def operation(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[Options]
    ) -> Any:
        """Declares a public operation, which runs one `Op` or is composed of several.

        It is a decorator, with or without `Options`. The ops must have been made before it.
        """
        if function is None:
            return partial(self.operation, **options)
        name = options.get("full_name") or f"{self.name}.{function.__name__}".lstrip(".")
        public = _public(name, function, is_traceable=self.is_traceable)
        register(name, public, _declared(name, options))
        return public


operation = Namespace("").operation


def _declared(name: str, options: Options) -> Declared:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(f"{name}: an operation has no option {', '.join(sorted(unknown))}")
    gradient, aten = options.get("gradient", {}), options.get("aten", [])
    for op, each in (gradient if isinstance(gradient, dict) else {name: gradient}).items():
        if op in OPS:
            OPS[op].gradient = each
        elif not isinstance(each, NoRules):
            raise ValueError(f"{name}: there is no op {op!r} for its gradient. Make the op first.")
    listed = aten if isinstance(aten, list) else [aten]
    routes = tuple(Aten(each) if isinstance(each, str) else each for each in listed)
    reason = gradient if isinstance(gradient, NoRules) else None
    return Declared(routes, options.get("fake"), options.get("is_internal", False), reason)


def _public(
    name: str, function: Callable[Parameters, Result], *, is_traceable: bool
) -> Callable[Parameters, Result]:
    @wraps(function)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if (is_traced := is_compiling() or this_thread.is_traced) or _compiles_frames():
            # Importing it loads torch's compiler, which takes seconds.
            from tuned_kernels.runtime.planning.dynamo import traced, untraced

            return (traced if is_traced and is_traceable else untraced)(name, *args, **kwargs)
        try:
            if observers:
                return observed(name, function, function, args, kwargs)
            return function(*args, **kwargs)
        except NotYetComputed:  # Looking for one beforehand would cost every call.
            if not any(isinstance(each, Deferred) for each in compat.tree_leaves((args, kwargs))):
                raise
        real = compat.tree_map_only(Deferred, methodcaller("computed"), (args, kwargs))
        return public(*real[0], **real[1])

    # torch.compile keeps a few graphs for each code object, and all operations would share these.
    public.__code__ = public.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return public


def between_graphs(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a method of what an untraceable operation returns, such as a sparse matrix's factors."""

    @wraps(method)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_compiling() or _compiles_frames():
            from tuned_kernels.runtime.planning.dynamo import untraced_method

            return untraced_method(method, *args, **kwargs)
        return method(*args, **kwargs)

    public.__code__ = public.__code__.replace(co_name=method.__name__)  # type: ignore[attr-defined]
    return public


def never_compiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what torch calls back between graphs. `torch.compiler.disable` would cost each call."""
    skip = compat.FrameAction.SKIP
    compat.set_code_exec_strategy(function.__code__, compat.FrameExecStrategy(skip, skip))
    return function
