"""What a function reaches besides its arguments, which neither a trace nor a probe would show."""

from __future__ import annotations

import builtins
import dis
import inspect
import itertools
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.functions import nested

PLAIN = bool, int, float, str, torch.dtype, type(None)
Globals = tuple[tuple[FunctionType, str, Any], ...]  # A function, a name there, and its value.
_PURE = "torch", "math", "numpy", "operator", "typing"


class Untraceable(Exception):
    """The message is a clause about the layer, such as "it branches on a tensor"."""


def unseen(name: str) -> Untraceable:
    return Untraceable(f"it reads {name}, whose changes could not be seen")


class NoRandomNumbers(compat.ModeWithoutDynamo):
    """A layer that seldom departs from a formula would pass for it, or not, by chance."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable("it draws random numbers")
        return func(*args, **kwargs or {})


def package_of(value: Any) -> str:
    return _module_of(value).partition(".")[0]


def _module_of(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(home)


def are_unchanged(found: Globals) -> bool:
    return not [name for each, name, value in found if each.__globals__.get(name) is not value]


class Outside:
    """Follows functions into those that they name, and into the methods of `kind`."""

    def __init__(self, kind: type = object) -> None:
        self._kind, self._followed = kind, set[FunctionType]()
        self.globals: Globals = ()
        self.has_with = False  # Such a block may set a mode, which a trace does not show.

    def follow(self, name: str, value: Any) -> None:
        """Raises `Untraceable` at anything that may hold state, such as a list or a logger."""
        if isinstance(value, tuple):
            for each in value:
                self.follow(name, each)
        elif isinstance(value, partial):
            self.follow(name, (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self.follow(name, value.__func__)
        elif isinstance(value, Tensor | nn.Module) or value is print:
            raise unseen(name)
        elif _module_of(value).startswith("numpy.random"):
            raise Untraceable("it draws random numbers")
        elif package_of(value) in _PURE or isinstance(value, (*PLAIN, type, ModuleType)):
            return
        elif isinstance(value, FunctionType):
            self._enter(value)
        elif not isinstance(value, BuiltinFunctionType) or not _is_free(value):
            raise unseen(name)

    def _enter(self, function: FunctionType) -> None:
        if function in self._followed:
            return
        self._followed.add(function)
        own = function.__code__
        for name, cell in zip(own.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                self.follow(name, cell.cell_contents)
        for code in (own, *nested(own)):
            for step, after in itertools.pairwise(dis.get_instructions(code)):
                self.has_with |= "WITH" in step.opname
                is_nonlocal = step.opname == "STORE_DEREF" and step.argval in own.co_freevars
                if is_nonlocal or step.opname == "STORE_GLOBAL":
                    raise Untraceable(f"it sets {step.argval} as it runs")
                if step.opname == "LOAD_GLOBAL":
                    self._global(function, step.argval, after)
            for name, kind in itertools.product(code.co_names, self._kind.__mro__):
                member = vars(kind).get(name)
                member = member.fget if isinstance(member, property) else member
                if isinstance(member, FunctionType | staticmethod | classmethod):
                    self.follow(name, member)

    def _global(self, function: FunctionType, name: str, after: dis.Instruction) -> None:
        value = function.__globals__.get(name, vars(builtins).get(name))
        self.follow(name, value)
        if package_of(value) in _PURE:
            if after.argval == "random":
                self.follow(name, getattr(value, "random", None))
            return
        if name in function.__globals__ and isinstance(value, (*PLAIN, tuple, FunctionType)):
            self.globals += ((function, name, value),)
        if isinstance(value, type | ModuleType) and after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name, member = f"{name}.{after.argval}", getattr(value, after.argval, None)
            if not inspect.isroutine(member):
                raise unseen(name)
            self.follow(name, member)


class _Lenient(Outside):
    def follow(self, name: str, value: Any) -> None:
        with suppress(Untraceable):
            super().follow(name, value)


def visible_globals(function: Any) -> Globals:
    """Those that can be watched, of a function whose decorators may keep state of their own."""
    outside = _Lenient()
    for each in (function, inspect.unwrap(function)):
        outside.follow("", each)
    return outside.globals


def _is_free(function: BuiltinFunctionType) -> bool:
    """Unlike the `append` of some list."""
    return isinstance(function.__self__, ModuleType | type | None)
