"""A spec for an op that we do not know: the user's reference, and patterns for its shapes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from conformance import shapes, values
from conformance.bounds import Judge
from conformance.draw import Draw
from conformance.oracles.measured import by_sensitivity
from conformance.recipes import Arguments, call
from conformance.spec import Spec

# References often compute in float32 whatever they are given, so they cannot judge float64.
DEFAULT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_TOKEN = re.compile(r"[A-Za-z_]\w*|\d+|\.\.\.")
_VALUES = (
    *(values.normal, values.normal, values.small_integers, values.ones, values.spike),
    *(values.large, values.off_centre, values.tiny, values.masked, values.some_nan),
)


def pattern_spec(
    reference: Callable[..., Any], patterns: str | Sequence[str], judge: Judge | None, name: str
) -> Spec:
    parsed = [_parse(each) for each in ([patterns] if isinstance(patterns, str) else patterns)]
    if not parsed:
        raise ValueError('shapes is empty: give one pattern for each argument, such as "m n"')
    # The last dimension of the first argument is where kernels loop, so it gets the most sizes.
    tokens = [*reversed(parsed[0]), *(token for pattern in parsed[1:] for token in pattern)]
    names = [token for token in dict.fromkeys(tokens) if token.isidentifier()]

    def cases(draw: Draw) -> Arguments:
        sizes = _draw_sizes(draw, parsed, names)
        kind = draw.choice("values", _VALUES)
        hard = draw.choice("argument with those values", (0, *range(len(parsed))))
        tensors = []
        for number, pattern in enumerate(parsed):
            shape = [size for token in pattern for size in sizes.get(token) or _fixed(token)]
            own = kind if number == hard or kind is values.small_integers else values.normal
            tensors.append(draw.tensor(f"arg{number}", shape, values=own, lead=number == 0))
        return call(*tensors)

    return Spec(
        name, reference=reference, cases=cases, dtypes=DEFAULT_DTYPES, judge=judge or by_sensitivity
    )


def _parse(pattern: object) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f'shapes: each pattern must be a string such as "m n", not {pattern!r}')
    tokens = pattern.replace(",", " ").split()
    for token in tokens:
        if not _TOKEN.fullmatch(token):
            raise ValueError(f'shapes: {token!r} in "{pattern}" is not a name, a number or "..."')
    return tokens


def _fixed(token: str) -> list[int]:
    return [] if token == "..." else [int(token)]


def _draw_sizes(draw: Draw, patterns: list[list[str]], names: list[str]) -> dict[str, list[int]]:
    """Each name's size, and the sizes that "..." stands for."""
    extent = draw.choice("extent", shapes.EXTENTS)
    sizes: dict[str, list[int]] = {}

    def beside(token: str) -> int:
        """The elements that the largest tensor with this dimension, or the output, has so far."""
        sharing = [pattern for pattern in patterns if token in pattern] or patterns
        known = ([n for each in p for n in sizes.get(each) or _known(each)] for p in sharing)
        everything = math.prod(n for each in sizes.values() for n in each if n) // 16
        return max(everything, *(math.prod(filter(None, each)) for each in known))

    single = [name for name in names if all(pattern.count(name) < 2 for pattern in patterns)]
    if extent == "broad" and len(single) > 1:
        pairs = {f"{a} and {b}": (a, b) for a, b in itertools.combinations(single, 2)}
        for name in draw.choice("broad sizes", pairs):
            most = max(shapes.MOST_ELEMENTS // beside(name), 1)
            sizes[name] = [draw.size(f"size {name}", shapes.BROAD_SIZES, most=most)]
    for number, name in enumerate(names):
        if name in sizes:
            continue
        if number == 0:
            options = shapes.WIDTHS_BY_EXTENT.get(extent, shapes.WIDTHS)
            repeats = max(pattern.count(name) for pattern in patterns)
            most = int((shapes.MOST_ELEMENTS / beside(name)) ** (1 / repeats))
            sizes[name] = [draw.size(f"size {name}", options, most=max(most, 1))]
        elif number == 1 and extent == "empty":
            sizes[name] = [0]
        else:
            options = (shapes.MANY_ROWS,) if (number, extent) == (1, "tall") else shapes.OTHER_SIZES
            is_square = any(pattern.count(name) > 1 for pattern in patterns)
            options = (4, 1, 2, 3, 5, 17) if is_square else options
            sizes[name] = [shapes.size_within(draw, f"size {name}", options, beside(name))]
    if any("..." in pattern for pattern in patterns):
        sizes["..."] = []
        for number in range(draw.choice("leading dimensions", (1, 0, 2, 3))):
            size = shapes.size_within(draw, f"leading {number}", shapes.OTHER_SIZES, beside("..."))
            sizes["..."].append(size)
    return sizes


def _known(token: str) -> list[int]:
    return [int(token)] if token.isdigit() else []
