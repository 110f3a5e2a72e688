"""Which of a call's arguments go by position and which by name, so that the reference takes it too.

A launcher has names, defaults and perhaps further parameters of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from conformance.engine.subject import Subject
from conformance.inference.specs import InferredSpec
from conformance.spec import own_specs
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.only import signature_of


class Spelling(NamedTuple):
    """Parameters of the function. `names` are what the spec calls them, where that differs."""

    parameters: Mapping[str, Parameter]
    by_position: list[str]
    by_name: list[str]
    names: dict[str, str]

    def completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the defaults of those that are passed."""
        passed = (self.parameters[name] for name in (*self.by_position, *self.by_name))
        named = {each.name: given.get(each.name, each.default) for each in passed}
        return {name: each for name, each in named.items() if each is not Parameter.empty}

    def call(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args: list[Any] = []
        for name in filter(named.__contains__, self.by_position):
            is_starred = self.parameters[name].kind is Parameter.VAR_POSITIONAL
            args += named[name] if is_starred else [named[name]]
        return tuple(args), {name: named[name] for name in self.by_name if name in named}


def declared(subject: Subject) -> Callable[..., Any]:
    """The function that users call. Beside a module, the checker calls it through an adapter."""
    return getattr(subject.function, "adapted", subject.function)


def spelling_of(subject: Subject, given: Mapping[str, Any]) -> Spelling:
    """A launcher is also passed those of its defaults for which the reference may have others."""
    function = declared(subject)
    parameters = inspect.signature(function).parameters
    own = [name for name, each in parameters.items() if each.kind < each.KEYWORD_ONLY]
    if hasattr(function, "launcher"):
        twins, keywords = _counterparts(subject, parameters, own, given)
    else:
        twins = {n: n for n in own if parameters[n].default is Parameter.empty and n in given}
        keywords = set()
    needs_place = [
        name in twins
        or (name in given and parameters[name].kind != Parameter.POSITIONAL_OR_KEYWORD)
        for name in own
    ]
    count = max((place + 1 for place, needs in enumerate(needs_place) if needs), default=0)
    rest = [name for name in parameters if name not in own[:count]]
    by_name = [name for name in rest if name in given or name in keywords]
    return Spelling(parameters, own[:count], by_name, twins)


def _counterparts(
    subject: Subject, parameters: Mapping[str, Parameter], own: list[str], given: Mapping[str, Any]
) -> tuple[dict[str, str], set[str]]:
    """A launcher's parameters that stand in the spec's places, and those that go by name."""
    spec = subject.spec
    if isinstance(spec, InferredSpec):
        stated, keywords = spec.signature.positional, set(spec.signature.keywords)
        stated = stated if spec.passes_weights else stated[: len(stated) - len(spec.weights)]
        # A call may give more than the claims state, and the reference then has to take that too.
        further = [n for n in own[len(stated) :] if n in given and n not in keywords]
        twins = {name: name for name in further if name not in _parameters(spec.reference)}
        return dict(zip(own, stated, strict=False)) | ({} if spec.weights else twins), keywords
    is_built_in = spec.name in own_specs() and own_specs()[spec.name].reference is spec.reference
    theirs = _parameters(
        OPERATIONS.get(spec.name, spec.reference) if is_built_in else spec.reference
    )
    if not theirs or any(each.kind is each.VAR_POSITIONAL for each in theirs.values()):
        places = [*theirs, *own[len(theirs) :]]
        return dict(zip(own, places, strict=False)), set(parameters)
    # A built-in spec's bound looks for an option, such as `dtype`, by its name.
    keywords = {
        name
        for name, each in theirs.items()
        if each.kind is each.KEYWORD_ONLY or (is_built_in and each.default is not each.empty)
    }
    places = [name for name, each in theirs.items() if each.kind < each.KEYWORD_ONLY]
    places = [name for name in places if name != "inplace"]  # No reference takes that.
    twins = {
        name: twin
        for name, twin in zip(own, places, strict=False)
        if name not in keywords and (name in theirs or twin not in parameters)
    }
    return twins, set(theirs)


def _parameters(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    signature = signature_of(function)
    return signature.parameters if signature else {}
