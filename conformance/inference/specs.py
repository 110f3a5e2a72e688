"""The spec that a `reference=` and the claims beside it amount to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from conformance.claims import Claims
from conformance.inference import adapters
from conformance.inference.examples import Inference, lead_dtype
from conformance.inference.signature import (
    DEFAULT_DTYPES,
    Given,
    Options,
    Signature,
    as_written,
    described,
)
from conformance.oracles.measured import measured
from conformance.patterns import Pattern
from conformance.spec import ForeignSpec, Writes, suggest
from tuned_kernels._torch_compat import tree_leaves


@dataclass(frozen=True, kw_only=True)
class InferredSpec(ForeignSpec):
    """The last positional arguments of its `signature` are a module's `weights`.

    A plain function beside that module is given them only if it `passes_weights`.
    """

    signature: Signature
    weights: tuple[str, ...]
    passes_weights: bool
    example: tuple[tuple[Any, ...], dict[str, Any]] | None


def spec_from(fn: Callable[..., Any], claims: Claims) -> tuple[Callable[..., Any], ForeignSpec]:
    """With `fn` as the checker must call it."""
    reference = claims.get("reference")
    given = [name for name in ("shapes", "inputs", "example") if claims.get(name) is not None]
    if reference is None or not given:
        raise TypeError(
            'say what fn computes: like="softmax", or reference= with example=(x, y), '
            'inputs={"x": "m n"} or shapes=("m n",)'
        )
    if given[1:]:
        raise TypeError(
            f"give only one of shapes=, inputs= and example=, not {' and '.join(given)}"
        )

    own_names, weights = adapters.parameter_names(reference), adapters.weights_of(reference, fn)
    original = fn
    if isinstance(fn, nn.Module) or isinstance(reference, nn.Module):
        buffers = adapters.updated_buffers(fn, reference)
        fn, reference = (adapters.taking_weights(x, [*weights], buffers) for x in (fn, reference))
    dtypes, inferred = DEFAULT_DTYPES, ""
    example_call = None
    if (example := claims.get("example")) is None:
        arguments = _stated(claims)
        if arguments.keys() <= set(own_names):
            arguments = {name: arguments[name] for name in own_names if name in arguments}
        keywords = _misplaced(list(arguments), claims["reference"], original)
    else:
        named, keywords = _named(example, own_names)
        if isinstance(example, Mapping):
            keywords = max(keywords, _misplaced(list(named), original), key=len)
        placed = tuple(each for name, each in named.items() if name not in keywords)
        example_call = placed, {name: named[name] for name in keywords}
        dtypes = (lead_dtype(named, weights),)  # type: ignore[assignment]
        try:
            arguments = Inference(
                reference, named, weights, keywords, writes=bool(claims.get("mutates"))
            ).arguments()
        except Exception as error:
            raise ValueError(
                "example: on copies of it on the CPU, the reference raised "
                f"{type(error).__name__}: {error}"
            ) from error
        listed = ", ".join(f'"{name}": {as_written(each)}' for name, each in arguments.items())
        inferred = f"inputs={{{listed}}}"

    places = _places(claims.get("mutates") or (), arguments, own_names, keywords)
    written = [at if isinstance(at, str) else list(arguments)[at] for at in places]
    signature = Signature(
        reference, {**arguments, **weights}, claims.get("sizes"), written, keywords, dtypes[0]
    )
    name, baseline = getattr(fn, "__name__", ""), reference
    reference = adapters.in_any_precision(reference)
    return fn, InferredSpec(
        name if name.isidentifier() else "kernel",
        reference=adapters.returning_writes(reference, places) if places else reference,
        cases=signature.cases,
        dtypes=dtypes,
        judge=measured,
        baseline=baseline,
        writes=places,
        inferred=inferred,
        signature=signature,
        weights=tuple(weights),
        passes_weights=adapters.needs_more(original, len(arguments) - len(keywords)),
        example=example_call,
    )


def _stated(claims: Claims) -> dict[str, Any]:
    inputs, shapes = claims.get("inputs"), claims.get("shapes")
    if shapes is not None:
        listed = [shapes] if isinstance(shapes, str) else list(shapes)
        if not listed:
            raise ValueError('shapes is empty: give one pattern for each argument, such as "m n"')
        return {f"arg{n}": described("shapes", "", each) for n, each in enumerate(listed)}
    if not (isinstance(inputs, Mapping) and inputs and all(isinstance(x, str) for x in inputs)):
        raise TypeError(
            f'inputs must be a dict such as {{"x": "m n", "p": [1, 2]}}, not {inputs!r}'
        )
    return {name: described("inputs", name, each) for name, each in inputs.items()}


def _named(example: object, names: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments by name, and the names of those that are passed by it."""
    if isinstance(example, Mapping):
        count = next((n for n, name in enumerate(names) if name not in example), len(names))
        ordered = {name: example[name] for name in names[:count]} | dict(example)
        return ordered, list(ordered)[count:]
    args = (example,) if isinstance(example, Tensor) else example
    if not (isinstance(args, tuple | list) and args):
        raise TypeError(f"example must be a tuple of the call's arguments, not {example!r}")
    return {names[n] if n < len(names) else f"arg{n}": each for n, each in enumerate(args)}, []


def _misplaced(names: list[str], *functions: Any) -> list[str]:
    """Those from the first on that one of the functions has at another position, or at none."""
    for place, name in enumerate(names):
        for function in functions:
            is_there = adapters.parameter_names(function)[place : place + 1] == [name]
            if not is_there and set(names[place:]) <= adapters.keyword_names(function):
                return names[place:]
    return []


def _places(
    mutates: object, arguments: Mapping[str, Any], own_names: list[str], keywords: list[str]
) -> Writes:
    names = [mutates] if isinstance(mutates, str) else mutates
    if not (isinstance(names, tuple | list) and all(isinstance(each, str) for each in names)):
        raise TypeError(f'mutates must be names of parameters, such as ("out",), not {mutates!r}')
    positional = [name for name in arguments if name not in keywords]
    known: dict[str, int | str] = {name: name for name in keywords}
    for listed in (positional, own_names[: len(positional)]):
        known |= {name: place for place, name in enumerate(listed)}
    for name in names:
        if name not in known:
            raise ValueError(f"mutates: there is no parameter {name!r}. {suggest(name, known)}")
        place = known[name]
        argument = arguments[place if isinstance(place, str) else positional[place]]
        leaves = tree_leaves(argument.listed if isinstance(argument, Options) else argument)
        if not all(isinstance(each, Pattern | Given | None) for each in leaves):
            raise ValueError(f"mutates: {name!r} is not a tensor, or a list of tensors")
    return {known[name]: name for name in names}
