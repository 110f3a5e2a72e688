"""Validating a kernel's claims, and making the `Subject` that the engine checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Unpack

import torch

from conformance.claims import Claims
from conformance.engine.reproducer import Reproducer, ReproducerWriter
from conformance.engine.subject import Subject
from conformance.inference.specs import spec_from
from conformance.oracles.float8 import stores_float8
from conformance.oracles.measured import allowing_tf32
from conformance.spec import ForeignSpec, Spec, find_spec, own_spec, suggest
from conformance.specs.elementwise.formulas import formula_spec
from tuned_kernels.elementwise.expression import Formula
from tuned_kernels.gradients import has_checked_gradient
from tuned_kernels.runtime import dtypes as types
from tuned_kernels.runtime.registry import OPERATIONS, is_operation

_WITH_A_REFERENCE = ("reference", "shapes", "inputs", "example", "sizes", "mutates")


def make_subject(fn: Callable[..., Any], **given: Unpack[Claims]) -> Subject:
    """A claim that is None is left to a tunable launcher's own, or to the spec."""
    if isinstance(own := getattr(fn, "subject", None), Subject):
        return own  # It is a suite, which knows all this.
    told: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in told.keys() - Claims.__annotations__:
        raise TypeError(f"there is no argument {name!r}. {suggest(name, Claims.__annotations__)}")
    for name in ("fn", "reference", "only", "bound"):
        if not callable(value := {**told, "fn": fn}.get(name, print)):
            raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    for name in ("tf32", "repeats", "invalid", "grad"):
        if told.get(name, False) not in (False, True):
            raise TypeError(f"{name} must be True or False, not {told[name]!r}")
    stated = dict(getattr(fn, "claims", {})) if hasattr(fn, "launcher") else {}  # By `tunable`.
    if told.keys() & {"like", "reference", "shapes", "inputs", "example"}:
        stated = {n: x for n, x in stated.items() if n != "like" and n not in _WITH_A_REFERENCE}
    claims: Any = stated | told

    function, spec, has_any_dtype = _described(fn, claims)
    if claims.get("tf32") and "bound" in claims:
        raise TypeError(
            "give tf32=True or bound=, not both: a bound of your own says what it allows"
        )
    judge = allowing_tf32(spec.judge) if claims.get("tf32") else claims.get("bound", spec.judge)
    spec = replace(spec, judge=judge, repeats=claims.get("repeats", spec.repeats))
    is_ours, grad = is_operation(fn, spec.name), claims.get("grad")
    others = types.FLOAT8 if is_ours and stores_float8(spec) else ()
    chosen = _dtypes(spec, claims.get("dtypes"), others, any_dtype=has_any_dtype)
    if isinstance(spec, ForeignSpec) and spec.inferred and "dtypes" not in claims:
        spec = replace(spec, inferred=f"{spec.inferred}, dtypes={list(chosen)}")
    if grad is None:
        grad = is_ours and has_checked_gradient(spec.name)
    elif grad and not any(each.is_floating_point or each.is_complex for each in chosen):
        raise ValueError(f"grad=True needs a float dtype, and dtypes has {types.names(chosen)}")
    invalid, reproducer = (
        bool(claims.get("invalid")) or is_ours,
        _reproducer(fn, told, spec, chosen),
    )
    function = _using(function, spec.used) if spec.used else function
    return Subject(function, spec, chosen, claims.get("only"), invalid, reproducer, grad)


def _using(function: Callable[..., Any], used: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def using(*args: Any, **kwargs: Any) -> Any:
        return used(function(*args, **kwargs), *args, **kwargs)

    return using


def _described(fn: Callable[..., Any], claims: Any) -> tuple[Callable[..., Any], Spec, bool]:
    """What to call, its spec, and whether that draws cases in any dtype."""
    like, has_reference = claims.get("like"), claims.keys() & _WITH_A_REFERENCE
    if like is not None:
        if has_reference:
            others = " and ".join(f"{name}=" for name in _WITH_A_REFERENCE if name in claims)
            raise TypeError(
                f"give like=, or reference= with its arguments, but not both: drop {others}"
            )
        if not isinstance(like, str | Spec):
            raise TypeError(f'like must be a name such as "softmax", or a Spec, not {like!r}')
        return fn, find_spec(like) if isinstance(like, str) else like, False
    if not has_reference:
        if isinstance(formula := getattr(fn, "like", None), Formula):
            return fn, formula_spec(formula), False
        if name := next((name for name, ours in OPERATIONS.items() if ours is fn), None):
            return fn, own_spec(name), False
    return *spec_from(fn, claims), True


def _reproducer(
    fn: Callable[..., Any], told: dict[str, Any], spec: Spec, dtypes: tuple[torch.dtype, ...]
) -> Reproducer:
    writer = ReproducerWriter()
    written = [writer.name(fn, "fn")]
    if isinstance(like := told.get("like"), str):
        written.append(f'like="{like}"')
    elif like:
        written.append(f"like={writer.name(like, 'spec')}")
    elif is_operation(fn, spec.name) and spec.name in OPERATIONS:
        written.append(f'like="{spec.name}"')
    for name in ("reference", "example"):
        if name in told:
            written.append(f"{name}={writer.name(told[name], name)}")
    for name in ("shapes", "inputs", "sizes", "mutates", "tf32"):
        if name in told:
            written.append(f"{name}={writer.literal(told[name], name)}")
    if "dtypes" in told:
        written.append(f"dtypes={list(dtypes)}")
    if any("torch." in each.partition("=")[2] for each in written):
        writer.imports.append("import torch")
    if "bound" in told:
        written.append(f"bound={writer.name(told['bound'], 'bound')}")
    if "repeats" in told:
        written.append(f"repeats={told['repeats']}")
    return Reproducer(tuple(writer.imports), tuple(written))


def _dtypes(
    spec: Spec, wanted: object, others: tuple[torch.dtype, ...], *, any_dtype: bool
) -> tuple[torch.dtype, ...]:
    """The `others` are checked only if they are wanted."""
    if wanted is None:
        return tuple(spec.dtypes)
    listed = list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
    if not listed:
        raise ValueError("dtypes is empty, so there would be nothing to check")
    offered = types.NUMBERS if any_dtype else (*spec.dtypes, *others)
    chosen = {types.parse(each) if isinstance(each, str) else each: each for each in listed}
    for dtype, given in chosen.items():
        if dtype not in offered:
            hint = suggest(str(given), map(types.name, offered)) if dtype is None else ""
            takes = hint or f"It takes {types.names(offered)}."
            raise ValueError(f"dtypes: {spec.name} has no cases in {given!r}. {takes}")
    return tuple(dtype for dtype in offered if dtype in chosen)
