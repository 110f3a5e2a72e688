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
from tuned_kernels._torch_compat import keystr, tree_leaves_with_path
from tuned_kernels.runtime.dtypes import FLOATS
from tuned_kernels.runtime.parsing import offer
from tuned_kernels.tuning.registry import USERS_SPECS

# The names of the arguments that an op writes to, by their places or their keywords.
Writes = Mapping[int | str, str]
Cases = Callable[[Draw], Arguments]


@dataclass(frozen=True)
class Invalid:
    """A call that a kernel must refuse.

    Attributes:
        arguments: A function that draws the invalid call's arguments.
        raises: The exception type, or several types. Any kernel must raise one of them. Our own
            ops must raise an error that is an instance of all of them.
        names: The argument that is at fault. The message from one of our own ops must name it.
        mentions: A regular expression that the message from any kernel must match.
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
    """What it means for an op to be right: its reference, its valid calls and its errors.

    Only `name`, `reference` and `cases` are required.

    Attributes:
        name: The name by which `like=` finds the spec.
        reference: Computes the op with PyTorch, in whatever dtypes it is given. It must not change
            its inputs.
        cases: Takes a `Draw`, and returns the arguments of one case, made with `conformance.call`.
        dtypes: The dtypes in which cases are drawn.
        judge: The bound, which says how close a result must come, such as `conformance.ulps(2)`.
            The default is `conformance.exact`.
        out: Whether the op takes `out=`.
        repeats: Whether two runs must agree bit for bit. If false, they must agree only under
            `torch.use_deterministic_algorithms(True)`.
        errors: The calls that must be refused, each under a name.
        huge: Cases of more than 2^31 elements, each under a name. They run only on a GPU, at full
            depth.
        baseline: The call that a PyTorch user would make, which the op is timed against. Give it if
            the reference does more work than that call.
        fill: Chooses the tuner's values for tensors that cannot hold arbitrary values. It is given
            a workload call's arguments by name, and returns the values by argument name.
        light: Whether our own test suite draws fewer cases for the op at the default depth. This
            does not apply to the op that is fully crossed for its kernel template. See
            `conformance/engine/templates.py`.
        typical: Makes a call for the built-in workload, given a `Draw`, a number of rows and a
            width. By default the tuner raises the sizes of the simplest case to those numbers,
            which for some ops would make a vast call.
        picked: For an op that may pick any of several equal elements and that returns their
            indices. It is given those indices and then the call's arguments, and returns the picked
            elements. The op's gradient is compared with the gradient of those elements.
        has_baseline: False if PyTorch has no such op, so that no time is reported as PyTorch's.
        strict_gradient: The extra demands on the gradient of our own op, which other kernels need
            not meet.
        gradient_cases: Draws the cases of the backward pass, if some of `cases` have no gradient.
        aligned: For an op whose results are right with either sign, as eigenvectors are. It is
            given the op's results and then the call's arguments, and returns the reference's
            results with the same signs. The op's gradient is compared with the gradient of those.
        dense_reference: For the gradient of an op on sparse matrices. It is given them as dense
            ones, and returns dense results.
        used: For an op that returns an object, such as factors with a method `solve`. It is given
            the object and then the call's arguments, and returns the tensors that are checked. The
            reference returns those tensors.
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
    gradient_cases: Cases | None = None
    aligned: Callable[..., Any] | None = None
    dense_reference: Callable[..., Any] | None = None
    used: Callable[..., Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ForeignSpec(Spec):
    """The spec of an op that we have no kernel for. A case that its reference refuses is declined.

    If it `writes` to arguments, its reference is made with
    `adapters.returning_writes`. `inferred` says what was guessed from an example. With
    `may_round_result`, a result may have the first argument's dtype in place of the reference's.
    """

    writes: Writes = field(default_factory=dict)
    inferred: str = ""
    may_round_result: bool = False


def written_by(spec: Spec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return written_among(spec.writes if isinstance(spec, ForeignSpec) else {}, args, kwargs)


def written_among(writes: Writes, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor by its name. An argument may be a list of them, or None."""
    given = {name: kwargs[at] if isinstance(at, str) else args[at] for at, name in writes.items()}
    return {
        name + keystr(path): leaf
        for name, argument in given.items()
        for path, leaf in tree_leaves_with_path(argument)
        if leaf is not None
    }


_specs: dict[str, Spec] = {}
_registered: dict[str, Spec] = USERS_SPECS  # torch.compile asks them for a result's shape.
_families: dict[str, str] = {}


def register(spec: Spec) -> Spec:
    """Makes a spec known by its name to `like=`, `--target` and `@kernels.tunable`.

    Args:
        spec: The spec. It takes the place of any other of that name, a built-in one too. Our own
            operations are still held to their own specs.

    Returns:
        The same spec.
    """
    if not isinstance(spec, Spec):
        raise TypeError(f"register: spec must be a conformance.Spec, not {type(spec).__name__}")
    _registered[spec.name] = spec
    return spec


def built_in(name: str, kind: type[Spec] = Spec, **fields: Any) -> None:
    """Declares one of the specs under `specs/`. A reference of our own making is no baseline."""
    is_pytorchs = str(getattr(fields["reference"], "__module__", "")).startswith("torch")
    fields.setdefault("has_baseline", is_pytorchs or fields.get("baseline") is not None)
    _specs[name] = kind(name, **fields)
    caller = sys._getframe(1).f_globals["__name__"]
    _families[name] = caller.removeprefix("conformance.specs.").partition(".")[0]


@cache
def _import_built_ins() -> None:
    package = importlib.import_module("conformance.specs")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def family_of(name: str) -> str | None:
    """The folder under `specs/` that declares a built-in spec."""
    _import_built_ins()
    return _families.get(name)


def own_specs() -> dict[str, Spec]:
    """The built-in ones, whatever a user has registered."""
    _import_built_ins()
    return _specs


def known_specs() -> Mapping[str, Spec]:
    return own_specs() | _registered


def own_spec(name: str) -> Spec:
    return own_specs().get(name) or find_spec(name)


def find_spec(name: str) -> Spec:
    specs = known_specs()
    if name not in specs:
        raise ValueError(f"there is no spec named {name!r}. {suggest(name, specs)}")
    return specs[name]


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one."""
    names = sorted(known)
    return offer(difflib.get_close_matches(name.lower(), names, cutoff=0.5), names)
