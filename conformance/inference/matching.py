"""Reading a real call by a signature's patterns: its sizes by name, and what its tensors hold."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from conformance.draw import Draw
from conformance.inference.signature import Given, Options, Signature, given_recipe, values_of
from conformance.patterns import LEADING, Pattern, Size, evaluate, names_in
from conformance.recipes import Recipe

# For a size that only limits indices, and so cannot be read off a call.
_UNSEEN_SIZE = 128

Spelt = tuple[tuple[Any, ...], dict[str, Any]]


class Match:
    """Its tensors are anything with a `shape`. Leading sizes are named "...0", "...1" and so on.

    A call that does not `fit` the patterns still gets the sizes that come first in it.
    """

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._signature, self._args, self._kwargs = signature, args, kwargs
        self.sizes: dict[str, int] = {}
        self._equations: list[tuple[str, int]] = []
        self.fits = True
        self._mapped(self._read)
        self._solve()
        self.fits &= all(evaluate(each, self.sizes) == size for each, size in self._equations)

    def filled(self) -> Spelt:
        """The call of recipes, each with the values that its pattern asks for."""

        def fill(described: object, leaf: Any) -> object:
            if not isinstance(leaf, Recipe):
                return leaf
            draw, kind = Draw({}, [leaf.dtype], extended=False), None
            if isinstance(described, Given) and described.values.shape == leaf.shape:
                kind = given_recipe(draw, leaf.name, described).values
            elif isinstance(described, Pattern):
                has_room = leaf.numel <= evaluate(described.below or 0, self.sizes)
                pattern = replace(described, distinct=described.distinct and has_room)
                kind = values_of(draw, leaf.name, pattern, self.sizes)
            return replace(leaf, values=kind or leaf.values)

        return self._mapped(fill)

    def at(self, sizes: Mapping[str, int], reshape: Callable[[Any, tuple[int, ...]], Any]) -> Spelt:
        """A call that fits, with other values for some of its sizes."""
        wanted = self._signature.with_room_for_distinct_indices({**self.sizes, **sizes})
        leading = [size for name, size in wanted.items() if name.startswith(LEADING)]

        def resize(described: object, leaf: Any) -> object:
            if isinstance(described, Size):
                return evaluate(described.expression, wanted)
            if isinstance(described, Pattern):
                return reshape(leaf, tuple(described.shape_at(wanted, leading)))
            return leaf

        return self._mapped(resize)

    def _read(self, described: object, leaf: Any) -> None:
        if not _is_like(described, leaf):
            self.fits &= not isinstance(described, Pattern | Size)
        elif isinstance(described, Size):
            self._equations.append((described.expression, leaf))
        elif isinstance(described, Pattern):
            shape, expressions = list(leaf.shape), described.sizes
            if LEADING in expressions:
                start, count = expressions.index(LEADING), len(shape) - len(expressions) + 1
                leading = {f"{LEADING}{n}": shape.pop(start) for n in range(count)}
                if any(name.startswith(LEADING) for name in self.sizes):
                    self.fits &= leading == self.sizes
                else:
                    self.sizes |= leading
                expressions.remove(LEADING)
            self._equations += zip(expressions, shape, strict=False)

    def _solve(self) -> None:
        """Plain names come first, and then expressions in which one name is left."""
        equations = sorted(self._equations, key=lambda each: not each[0].isidentifier())
        while unknown := [name for name in self._signature.names if name not in self.sizes]:
            for expression, size in equations:
                if len(names := set(names_in(expression)) - self.sizes.keys()) == 1:
                    self._solve_for(names.pop(), expression, size)
                    break
            else:
                is_seen = any(unknown[0] in names_in(each) for each, _ in equations)
                wanted = 1 if is_seen else _UNSEEN_SIZE
                self.sizes[unknown[0]] = self._signature.nearest_allowed(unknown[0], wanted)

    def _solve_for(self, name: str, expression: str, size: int) -> None:
        self.sizes[name] = bisect.bisect_left(
            range(2**40), size, key=lambda n: evaluate(expression, {**self.sizes, name: n})
        )

    def _mapped(self, change: Callable[[object, Any], Any]) -> Spelt:
        def walk(described: object, value: Any) -> Any:
            if isinstance(described, Options):
                described = next((x for x in described.listed if _is_like(x, value)), None)
            if isinstance(described, tuple | list) and _is_like(described, value):
                return type(value)(map(walk, described, value))
            return change(described, value)

        stated, positional = self._signature.arguments, self._signature.positional
        args = [
            walk(stated[name], each) for name, each in zip(positional, self._args, strict=False)
        ]
        kwargs = {name: walk(stated.get(name), each) for name, each in self._kwargs.items()}
        return (*args, *self._args[len(args) :]), kwargs


def typical_sizes(match: Match, signature: Signature, rows: int, width: int) -> dict[str, int]:
    """The first size is `width`. The others are as large as a matrix of so many `rows` allows."""
    first, others = signature.names[:1], rows
    while True:
        wanted = {name: width if name in first else others for name in match.sizes}
        sizes = {name: signature.nearest_allowed(name, size) for name, size in wanted.items()}
        leading = [size for name, size in sizes.items() if name.startswith(LEADING)]
        shapes = (each.shape_at(sizes, leading) for each in signature.patterns)
        if others == 1 or max(map(math.prod, shapes), default=0) <= 2 * rows * max(rows, width):
            return sizes
        others //= 2


def _is_like(described: object, value: object) -> bool:
    if isinstance(described, tuple | list):
        is_as_long = isinstance(value, tuple | list) and len(value) == len(described)
        return is_as_long and all(map(_is_like, described, value))  # type: ignore[call-overload]
    if isinstance(described, Pattern):
        shape, sizes = getattr(value, "shape", None), described.sizes
        if shape is None:
            return False
        return len(shape) >= len(sizes) - 1 if LEADING in sizes else len(shape) == len(sizes)
    return type(value) is int if isinstance(described, Size) else True
