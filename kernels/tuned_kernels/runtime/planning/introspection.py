"""Inspecting calls, and forcing their configurations: for `explain`, the checker and the tuner."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.variant import Choice

T = TypeVar("T")
_Mode = compat.DispatchModeKey


def is_tracing() -> bool:
    """Whether calls go into a graph, in which whatever the host has read stays fixed."""
    return bool(compat.len_dispatch_stack()) and any(
        map(compat.get_dispatch_mode, (_Mode.FAKE, _Mode.PROXY, _Mode.FUNCTIONAL))
    )


class _Captured(BaseException):
    """Unwinds from an op before it runs."""

    def __init__(self, call: Call) -> None:
        self.call = call


@contextmanager
def planned_by(make_plan: Callable[[Call], Plan] | None) -> Iterator[None]:
    """Within the block, and in this thread only, `make_plan` decides what each call runs.

    With None, dispatch does, and an outer block does not see the calls.
    """
    token = planner.set(make_plan)
    try:
        yield
    finally:
        planner.reset(token)


class Ran(NamedTuple):
    """A call of an op, its plan, and what that returned."""

    call: Call
    plan: Plan
    made: Any

    @property
    def untouched(self) -> list[Tensor]:
        """Its results, unless the shape or the strides of any have changed since."""
        results = [self.made] if isinstance(self.made, Tensor) else list(self.made)
        now = [(each.shape, each.stride()) for each in results]
        return results if now == [(x.shape, x.strides) for x in self.call.problem.outputs] else []


def run_watched(run: Callable[[], T]) -> tuple[T, list[Ran]]:
    """The result of `run`, and the plans that it ran."""
    steps: list[Ran] = []

    def watched(call: Call) -> Any:
        def launch(*given: Any) -> Any:
            steps.append(Ran(call, plan, plan.run(*given)))
            return steps[-1].made

        plan = call.plan(call.choose())
        return SimpleNamespace(run=launch)

    with planned_by(watched):
        return run(), steps


def first_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call | None:
    """The first op call that `function(*args, **kwargs)` makes, if any. It is not run."""

    def stop(call: Call) -> NoReturn:
        raise _Captured(call)

    try:
        with planned_by(stop):
            function(*args, **kwargs)
    except _Captured as captured:
        return captured.call
    return None


def capture(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    """`first_call`, where there must be one."""
    if call := first_call(function, *args, **kwargs):
        return call
    name = getattr(function, "__name__", function)
    raise TypeError(f"explain: {name} is not one of this package's operations, and calls none")


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """What `function(*args, **kwargs)` would run, without running or compiling it.

    The result has `.variant`, `.config` (a dict) and `.source`, which is one of "tuned",
    "nearest", "borrowed" and "default".
    """
    return capture(function, *args, **kwargs).choose()
