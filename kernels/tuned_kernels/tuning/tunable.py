"""`@tunable`: the search, checks, storage and dispatch of our ops, for any Python launcher."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling

from tuned_kernels.runtime.observing import this_thread
from tuned_kernels.tuning.launcher import Launcher
from tuned_kernels.tuning.registry import enrol
from tuned_kernels.tuning.space import Space, Where, checked_space
from tuning_db.rows import Setting


def tunable(
    *,
    space: Mapping[str, Iterable[Setting]] | Iterable[Any],
    where: Where = None,
    like: Any = None,
    reference: Callable[..., Any] | None = None,
    shapes: str | Sequence[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
    example: Any = None,
    sizes: Mapping[str, Any] | None = None,
    mutates: str | Sequence[str] | None = None,
    tf32: bool | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    only: Callable[..., object] | None = None,
    bound: Callable[..., Any] | None = None,
    repeats: bool | None = None,
    invalid: bool | None = None,
    grad: bool | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a launcher take its tuned parameters from the database.

        @kernels.tunable(like="softmax", space={"block": [256, 1024]})
        def my_softmax(x, dim, *, block): ...

    Callers leave the tuned parameters out. `tune` or `python -m tuner --target MODULE` finds their
    best values. If there is no stored winner, the first legal configuration runs. The launcher may
    decline a configuration by raising `NotImplementedError`.

    The arguments after `where` say what the launcher computes and which calls it takes, as they do
    in `conformance.check`. A winner must pass that check before it is stored.

    Args:
        space: A dict of the values to try for each tuned parameter, or a list of configurations,
            each a dict or a `triton.Config`. Values may be integers, finite floats, booleans,
            strings or None.
        where: A function that says whether a configuration is legal, or a list of such functions.
            Each is given the tuned parameters that it names.
        like: The name of a spec, or a `conformance.Spec`.
        reference: For an op with no spec, a function that computes the op with PyTorch.
        shapes: With `reference`, a pattern for each tensor argument, such as `("... m n", "n")`.
        inputs: With `reference`, a pattern or a list of options for each argument, by name.
        example: With `reference`, the arguments of one call.
        sizes: The values that a named size may have.
        mutates: The names of the reference's parameters that the launcher writes to.
        tf32: Whether a float32 product may use TF32.
        dtypes: The dtypes that the launcher takes.
        only: A function that is given a call's arguments, and says whether the launcher takes
            them. Any other call is not tuned, and runs with the default configuration.
        bound: How close results must come, in place of the spec's bound.
        repeats: Whether two runs must agree bit for bit. By default the spec decides.
        invalid: Whether to also check that invalid calls are refused.
        grad: Whether to also check the backward pass.

    Returns:
        A decorator for the launcher.
    """
    given = {"like": like, "reference": reference, "shapes": shapes, "dtypes": dtypes, "only": only}
    given |= {"bound": bound, "repeats": repeats, "invalid": invalid, "grad": grad}
    given |= {"inputs": inputs, "example": example, "sizes": sizes, "mutates": mutates}
    given |= {"tf32": tf32}
    claims = _checked_claims({name: value for name, value in given.items() if value is not None})
    stated = checked_space(space)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(function, FunctionType):
            raise TypeError(f"tunable: decorate a Python function, not a {type(function).__name__}")
        return as_function(Launcher(function, Space(stated, where, function), claims))

    return decorate


def as_function(launcher: Launcher) -> Callable[..., Any]:
    """What users call."""
    name = enrol(launcher)

    @wraps(launcher.function)
    def tuned(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or this_thread.is_traced:
            # Importing it loads torch's compiler, which takes seconds.
            from tuned_kernels.runtime.planning.dynamo import traced

            return traced(name, *args, **kwargs)[0]
        return launcher.eagerly(args, kwargs)

    # torch.compile keeps a few graphs for each code object, and all tunables would share these.
    tuned.__code__ = tuned.__code__.replace(co_name=launcher.name)  # type: ignore[attr-defined]
    launcher.public = tuned
    vars(tuned).update(like=launcher.claims.get("like"), claims=launcher.claims, launcher=launcher)
    vars(tuned).update(home=launcher.home, __signature__=launcher.signature)
    return tuned


def _checked_claims(claims: dict[str, Any]) -> dict[str, Any]:
    """What can be told without the checker, which a program that only dispatches never loads."""
    like = claims.get("like")
    if "reference" not in claims and not (isinstance(like, str) or hasattr(like, "cases")):
        raise TypeError(
            'tunable: like must be the name of a spec, such as "softmax", or a conformance.Spec, '
            f"not {like!r}. For an op with no spec, give reference= in its place."
        )
    for name in ("reference", "only", "bound"):
        if name in claims and not callable(claims[name]):
            raise TypeError(f"tunable: {name} must be callable, not {type(claims[name]).__name__}")
    return claims
