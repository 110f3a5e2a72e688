"""Asking a kernel's `only=` whether it takes a call. The checker and dispatch ask in one way."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Only:
    """The predicate need not name the optional arguments."""

    def __init__(self, predicate: Callable[..., object]) -> None:
        self._predicate, self._signature = predicate, signature_of(predicate)
        parameters = self._signature.parameters if self._signature else {}
        kinds = [parameter.kind for parameter in parameters.values()]
        self._names = list(parameters)
        self._takes_any_name = inspect.Parameter.VAR_KEYWORD in kinds
        self._places = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        self._takes_any_place = inspect.Parameter.VAR_POSITIONAL in kinds

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self._signature:
            args = args if self._takes_any_place else args[: self._places]
            if not self._takes_any_name:
                unfilled = self._names[min(len(args), self._places) :]
                kwargs = {name: value for name, value in kwargs.items() if name in unfilled}
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError:
                return False  # It speaks of an argument that this call lacks.
        return bool(self._predicate(*args, **kwargs))

    def of_bound(self, bound: inspect.BoundArguments) -> bool:
        """For a call as a user spelt it, which may pass by position what a case passes by name."""
        placed = len(bound.args) if self._takes_any_place else min(self._places, len(bound.args))
        named = dict(list(bound.arguments.items())[placed:])
        return self(bound.args, named)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None  # Built-in functions have none.
