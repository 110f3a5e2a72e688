"""Sending a user's function to the workers, which never run the user's script or notebook.

What can be imported goes by its name, and the rest by value.
"""

from __future__ import annotations

import inspect
import io
import linecache
import marshal
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from conformance.pytest_support.targets import load_module
from conformance.spec import Spec, known_specs, own_specs, register
from tuned_kernels import pointwise
from tuned_kernels.elementwise.expression import Formula
from tuned_kernels.tuning.launcher import Launcher
from tuned_kernels.tuning.tunable import as_function
from tuned_kernels.tuning.user_source import is_users

_CACHED = type(lru_cache(print))
# In the process that packed them. A copy there would redefine the user's classes.
_originals: dict[Path, Callable[..., Any]] = {}


class Parcel(NamedTuple):
    """The file is in a folder that only this user can open."""

    file: Path
    name: str
    fingerprint: str | None

    def open(self) -> Callable[..., Any]:
        if self.file in _originals:
            return _originals[self.file]
        try:
            sources, pickled = pickle.loads(self.file.read_bytes())
            for file, lines in sources.items():  # Triton reads its kernels' text.
                linecache.cache[file] = sum(map(len, lines)), None, lines, file
            specs, function = pickle.loads(pickled)
        except Exception as error:
            raise _unsendable(self.name, error) from error
        for spec in specs:
            register(spec)
        if self.fingerprint and function.launcher.fingerprint != self.fingerprint:
            raise ValueError(
                f"what {self.name} uses has been changed since its module was imported, so a "
                "worker would tune other code. Put the change in the file, and reload it."
            )
        return function


@contextmanager
def packed(function: Callable[..., Any]) -> Iterator[Parcel]:
    name, like = function.__name__, getattr(function, "like", None)
    spec = known_specs().get(like) if isinstance(like, str) else None
    is_registered = isinstance(spec, Spec) and spec is not own_specs().get(spec.name)
    pickler = _Pickler(pickled := io.BytesIO())
    try:
        pickler.dump(([spec] if is_registered else [], function))
    except Exception as error:
        raise _unsendable(name, error) from error
    with tempfile.TemporaryDirectory(prefix="tuned-kernels-") as folder:
        file = Path(folder, "function")
        file.write_bytes(pickle.dumps((pickler.sources, pickled.getvalue())))
        _originals[file] = function
        try:
            launcher = getattr(function, "launcher", None)
            yield Parcel(file, name, launcher and launcher.fingerprint)
        finally:
            del _originals[file]


def _unsendable(name: str, error: Exception) -> TypeError:
    return TypeError(
        f"{name} cannot be sent to the tuner's workers ({type(error).__name__}: {error}). "
        "Define it, or the object that it uses, at the top level of a module that can be imported."
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`sources` fills with the lines of each file or cell whose code goes by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            if lines := linecache.getlines(value.co_filename):
                self.sources[value.co_filename] = lines
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name.
        if isinstance(value, ModuleType):
            file = getattr(value, "__file__", None)
            if is_users(file) and value.__name__ != "__main__":  # It may be on no search path.
                return load_module, (value.__name__, file)
        elif inspect.isfunction(value) and isinstance(like := vars(value).get("like"), Formula):
            return _formula, (like.text, like.name, like.operands)
        elif inspect.isfunction(value) and isinstance(vars(value).get("launcher"), Launcher):
            return _by_name(value) or (as_function, (vars(value)["launcher"],))
        elif isinstance(value, Launcher):
            known = {"fingerprint": value.fingerprint, "signature": value.signature}
            return _launcher, (value.function, value.space, value.claims, known)
        elif isinstance(value, _CACHED):  # It would go by a name that no worker has.
            cached: Any = value
            return _by_name(value) or (_cached, (cached.__wrapped__, cached.cache_parameters()))
        elif (jit := sys.modules.get("triton.runtime.jit")) and type(value) is jit.JITFunction:
            return _by_name(value) or (_triton_kernel, (value.fn, _triton_options(value)))
        return super().reducer_override(value)


def _by_name(value: Any) -> tuple[Any, ...] | None:
    module = sys.modules.get(value.__module__)
    is_importable = value.__module__ != "__main__" and hasattr(module, "__file__")
    if is_importable and getattr(module, name := value.__name__, None) is value:
        return getattr, (module, name)
    return None


def _launcher(function: Any, space: Any, claims: Any, known: dict[str, Any]) -> Launcher:
    """The rest is `known` from the original, as a function that calls itself is not yet whole."""
    launcher = Launcher(function, space, claims)
    vars(launcher).update(known)
    return launcher


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**options)(function)


def _formula(text: str, name: str, operands: tuple[str, ...]) -> Callable[..., Any]:
    return pointwise(text, name=name, operands=operands)


def _triton_options(kernel: Any) -> dict[str, Any]:
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return {name: getattr(kernel, name) for name in names}


def _triton_kernel(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """The original holds a lock and compiled code."""
    from triton.runtime.jit import JITFunction

    return JITFunction(function, **options)
