"""Seeing what a module's `forward` does, without touching the module."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from tuned_kernels.integration.patching.outside import (
    PLAIN,
    Globals,
    NoRandomNumbers,
    Outside,
    Untraceable,
    are_unchanged,
    package_of,
    unseen,
)
from tuned_kernels.integration.patching.swaps import may_be_bypassed, original_class, own_forward

_ABSENT = object()
_FUNCTIONS = FunctionType, BuiltinFunctionType, MethodType, partial
# Parts of the names of the instructions whose effects a trace would miss.
_UNTRACED = ("JUMP", "WITH", "DEREF", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_ATTR", "IS_OP")
# These names of torch's reach beyond tensors.
_EFFECTS = ("cuda", "distributed", "profiler", "random", "manual_seed", "item", "tolist")


class Settings(NamedTuple):
    """A `forward`, and the plain attributes and globals that it read. A swap needs them to stay."""

    forward: Callable[..., Any]
    values: tuple[tuple[str, Any], ...]
    globals: Globals

    def hold_for(self, module: nn.Module) -> bool:
        forward, values, names = self
        for name, value in values:
            if getattr(module, name, _ABSENT) != value:
                return False
        return own_forward(module) is forward and (not names or are_unchanged(names))


class Child(NamedTuple):
    """A module that a swap does not call, as it was when it was traced."""

    kind: type
    settings: Settings

    def is_like(self, module: nn.Module) -> bool:
        is_alike = original_class(module) is self.kind
        return is_alike and may_be_bypassed(module) and self.settings.hold_for(module)


class Trace(NamedTuple):
    """`tensors` names the parameters and buffers that it read, and `children` those it called."""

    graph: fx.Graph
    settings: Settings
    tensors: tuple[str, ...]
    children: tuple[str, ...]
    arity: int
    has_with: bool

    @property
    def steps(self) -> list[str]:
        """The names of the functions and methods that it calls."""
        calls = (each for each in self.graph.nodes if each.op in ("call_function", "call_method"))
        return [getattr(each.target, "__name__", str(each.target)) for each in calls]

    @property
    def is_leaf(self) -> bool:
        return self.arity == 1 and not self.children

    @property
    def reads_its_mode(self) -> bool:
        """Then it may differ in training, as dropout does."""
        return any((x.op, x.target) == ("get_attr", "training") for x in self.graph.nodes)

    @property
    def numbers(self) -> list[float]:
        """Every float among its settings and its constants."""
        found = [value for _, value in self.settings.values]
        for node in self.graph.nodes:
            found += [*node.args, *node.kwargs.values()]
        return list(dict.fromkeys(each for each in found if type(each) is float))


def trace(module: nn.Module) -> Trace:
    """With a tensor for each required argument. Raises `Untraceable`."""
    forward, graph = own_forward(module), fx.Graph()
    tracer, arity = fx.proxy.GraphAppendingTracer(graph), len(required_arguments(forward)) - 1
    settings: dict[str, Any] = {}
    tensors: list[str] = []
    children: list[str] = []
    (outside := Outside(original_class(module))).follow("forward", forward)

    def call_child(name: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        children.append(name)
        return tracer.create_proxy("call_module", name, args, kwargs)

    def read(name: str, value: object) -> object:
        if isinstance(value, nn.Module):
            return partial(call_child, name)
        if isinstance(value, Tensor) or name == "training":
            tensors.extend([name] if isinstance(value, Tensor) else [])
            return tracer.create_proxy("get_attr", name, (), {})
        if not all(isinstance(x, (*PLAIN, *_FUNCTIONS)) for x in _as_tuple(value)):
            raise unseen(name)
        outside.follow(name, value)
        return settings.setdefault(name, value)

    def run() -> object:
        inputs = [tracer.create_proxy("placeholder", f"x{n}", (), {}) for n in range(arity)]
        return forward(stand_in(module, read), *inputs)

    record(tracer, run)
    held = Settings(forward, tuple(settings.items()), outside.globals)
    return Trace(
        graph, held, tuple(dict.fromkeys(tensors)), tuple(children), arity, outside.has_with
    )


def record(tracer: fx.proxy.GraphAppendingTracer, run: Callable[[], object]) -> None:
    try:
        with NoRandomNumbers():  # type: ignore[no-untyped-call]
            result = run()
        tracer.create_node("output", "output", (tracer.create_arg(result),), {})
    except Untraceable:
        raise
    except fx.proxy.TraceError:
        raise Untraceable("its steps depend on a tensor's shape, dtype or values") from None
    except Exception as error:
        raise Untraceable(f"it cannot be traced: {type(error).__name__}") from None


def is_straight(module: nn.Module) -> bool:
    """Whether its `forward` only calls torch and its children, in one order, and writes nothing.

    A trace is then all that it does.
    """
    forward = own_forward(module)
    if not isinstance(forward, FunctionType):
        return False
    if len(required_arguments(forward)) != forward.__code__.co_argcount:
        return False
    for each in dis.get_instructions(forward):
        is_in_place = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
        if is_in_place or any(part in each.opname for part in _UNTRACED):
            return False
        if each.opname == "LOAD_GLOBAL" and not _is_torchs(forward.__globals__.get(each.argval)):
            return False
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and not _is_pure(module, each.argval):
            return False
    return True


def _is_torchs(value: Any) -> bool:
    return package_of(value) in ("torch", "math")


def _is_pure(module: nn.Module, name: str) -> bool:
    """Not a write in place, a question about torch's modes, or a function of the user's."""
    if name.endswith("_") or name.startswith(("is_", "get_", "set_")) or name in _EFFECTS:
        return False
    member = vars(module).get(name, getattr(type(module), name, None))
    is_code = callable(member) or isinstance(member, property)
    return not is_code or _is_torchs(member)


def with_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> Callable[..., Any]:
    """Its own `forward`, with other parameters."""
    return partial(own_forward(module), stand_in(module, tensors.get))


def required_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    by_position = (each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return [each.name for each in by_position if each.default is each.empty]


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def stand_in(module: nn.Module, read: Callable[[str, Any], object]) -> Any:
    """Passes for the module, `super()` included. Its attributes go through `read`."""
    kind = original_class(module)

    class StandIn:
        def __getattribute__(self, name: str) -> object:
            if name == "__class__":
                return kind
            member = inspect.getattr_static(kind, name, None)
            if isinstance(member, FunctionType | property) and name not in vars(module):
                return member.__get__(self)
            return read(name, getattr(module, name))

        def __setattr__(self, name: str, value: object) -> None:
            raise Untraceable(f"it sets {name} as it runs")

    return StandIn()
