"""The checker's kinds of value, for a call at a workload's own size.

A spec draws its cases at sizes that it can afford. These carry its values over to the real one.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from conformance.draw import Pairwise
from conformance.engine.subject import Subject
from conformance.recipes import Arguments, Recipe
from conformance.values import Values, normal
from tuned_kernels._torch_compat import keystr, tree_leaves_with_path, tree_map_only
from tuned_kernels.runtime import dtypes

_DRAWS = 120


def variations(subject: Subject, arguments: Arguments) -> list[Arguments]:
    """The call as it is, and then until each tensor has held each kind that the spec draws for it.

    A tensor that the spec's `fill` has filled, such as an index, keeps its values.
    """
    named = _named(subject, arguments)
    free = {path: x for path, x in named.items() if isinstance(x, Recipe) and x.values is normal}
    drawn = [
        each
        for dtype in dict.fromkeys(x.dtype for x in free.values() if x.dtype in subject.dtypes)
        for each in _drawn(subject, dtypes.name(dtype))
    ]
    # Some kinds are valid only under some options, such as NaN in the triangle that is not read.
    fewest = min((_differences(each, named) for each in drawn), default=0)
    alike = [each for each in drawn if _differences(each, named) == fewest]
    found = [arguments]
    met: set[tuple[str, Values]] = {(path, normal) for path in free}
    for other in alike:
        kinds = {
            path: twin.values
            for path, recipe in free.items()
            if isinstance(twin := other.get(path), Recipe) and twin.dtype == recipe.dtype
            if _suits_any_shape(twin.values)
        }
        if not met.issuperset(kinds.items()):
            met.update(kinds.items())
            found.append(_refilled(arguments, {free[path]: kind for path, kind in kinds.items()}))
    return found


@cache
def _drawn(subject: Subject, dtype: str) -> list[dict[str, Any]]:
    pick, found = Pairwise(subject.spec.name), []
    for _ in range(_DRAWS):
        arguments = subject.draw({"dtype": dtype, "layout": "contiguous"}, pick).arguments
        with suppress(TypeError):  # The kernel has no parameter for one of them.
            found.append(_named(subject, arguments))
    return found


def _named(subject: Subject, arguments: Arguments) -> dict[str, Any]:
    bound = inspect.signature(subject.function).bind(*arguments.args, **arguments.kwargs)
    bound.apply_defaults()
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(dict(bound.arguments))}


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> int:
    """How many of their flags, names and omitted arguments two calls disagree on."""

    def options(named: Mapping[str, Any]) -> set[tuple[str, object]]:
        return {(path, x) for path, x in named.items() if isinstance(x, bool | str | None)}

    return len({path for path, _ in options(first) ^ options(second)})


def _suits_any_shape(kind: Values) -> bool:
    """One that was made for its case, as indices below a size are, has a closure."""
    return inspect.isfunction(kind) and kind.__closure__ is None


def _refilled(arguments: Arguments, kinds: Mapping[Recipe, Values]) -> Arguments:
    def change(recipe: Recipe) -> Recipe:
        return replace(recipe, values=kinds.get(recipe, recipe.values))

    parts = arguments.args, dict(arguments.kwargs), arguments.mutates
    return Arguments(*tree_map_only(Recipe, change, parts))
