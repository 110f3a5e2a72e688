"""What it means for an op to be right, and the register of those meanings."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Any

import torch

from conformance.bounds import Judge, exact
from conformance.draw import Draw
from conformance.recipes import Arguments
from conformance.values import Values
from tuned_kernels.runtime.dtypes import FLOATS

Cases = Callable[[Draw], Arguments]


@dataclass(frozen=True)
class Invalid:
    """A call that must be refused.

    Any kernel must raise one of `raises`, with a message that matches the pattern `mentions`. Ours
    must raise an error that is all of them, and that `names` the argument as well.
    """

    arguments: Cases
    raises: type[Exception] | tuple[type[Exception], ...]
    _: KW_ONLY
    names: str
    mentions: str = ""


@dataclass(frozen=True)
class StrictGradient:
    """Our own op's backward pass rounds nothing to a half type but the gradient itself.

    Its first float tensor also gets these `values`. If autograd on the spec's reference would not
    survive them, it runs on this `reference`.
    """

    values: Sequence[Values]
    reference: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Spec:
    """An op's reference, its valid arguments and its errors.

    reference: computes the op with PyTorch, at whatever dtypes it is given, and changes no input.
    cases: draws the arguments of one case.
    judge: how close a result must come. See `bounds.py`.
    out: whether the op takes `out=`.
    repeats: whether two runs must agree bit for bit. If not, only deterministic algorithms must.
    errors: the calls that must be refused, by name.
    huge: cases past 2^31 elements, by name, for a GPU at full depth.
    baseline: what a PyTorch user would call, for timing, if the reference does more than that.
    has_baseline: false if PyTorch has no such op, so that nothing is timed in its name.
    fill: given a workload's arguments by name, the values for tensors that cannot hold just any.
    typical: given a count of rows and a width, a call for the built-in workload. By default that
        is the simplest case with its sizes raised to those, which for some ops would be vast.
    picked: for an op that may pick any of several equal elements, and returns their indices. Given
        those and then the call's arguments, it returns the elements, whose gradient is the op's.
    light: at the default depth our own suite draws fewer cases for the op, unless it is the one
        that is fully crossed for its kernel template. See `engine/templates.py`.
    strict_gradient: what our own op's gradient is held to, beyond another kernel's.
    """

    name: str
    _: KW_ONLY
    reference: Callable[..., Any]
    cases: Cases
    dtypes: Sequence[torch.dtype] = FLOATS
    judge: Judge = exact
    out: bool = False
    repeats: bool = True
    errors: Mapping[str, Invalid] = field(default_factory=dict)
    huge: Mapping[str, Cases] = field(default_factory=dict)
    baseline: Callable[..., Any] | None = None
    fill: Callable[..., Mapping[str, Values]] | None = None
    light: bool = False
    typical: Callable[[Draw, int, int], Arguments] | None = None
    picked: Callable[..., Any] | None = None
    has_baseline: bool = True
    strict_gradient: StrictGradient | None = None


_specs: dict[str, Spec] = {}
_families: dict[str, str] = {}


def register(spec: Spec) -> Spec:
    """Makes a spec known by its name, to `like=`, `--target` and `@kernels.tunable`."""
    if not isinstance(spec, Spec):
        raise TypeError(f"register: spec must be a conformance.Spec, not {type(spec).__name__}")
    if spec.name in _built_in_names():
        raise ValueError(f"register: {spec.name!r} is a built-in spec. Choose another name.")
    _specs[spec.name] = spec
    return spec


def built_in(name: str, **fields: Any) -> None:
    """Declares one of the specs under `specs/`. A reference of our own making is no baseline."""
    is_pytorchs = str(getattr(fields["reference"], "__module__", "")).startswith("torch")
    fields.setdefault("has_baseline", is_pytorchs or fields.get("baseline") is not None)
    _specs[name] = Spec(name, **fields)
    caller = sys._getframe(1).f_globals["__name__"]
    _families[name] = caller.removeprefix("conformance.specs.").partition(".")[0]


@cache
def _built_in_names() -> frozenset[str]:
    package = importlib.import_module("conformance.specs")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return frozenset(_specs)


def family_of(name: str) -> str | None:
    """The folder under `specs/` that declares a built-in spec."""
    _built_in_names()
    return _families.get(name)


def known_specs() -> Mapping[str, Spec]:
    _built_in_names()
    return _specs


def find_spec(name: str) -> Spec:
    specs = known_specs()
    if name not in specs:
        raise ValueError(f"there is no spec named {name!r}. {suggest(name, specs)}")
    return specs[name]


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, cutoff=0.5):
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from {', '.join(names)}."
