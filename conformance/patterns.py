"""Describing a tensor argument by a pattern of named sizes, such as "b h 2*d"."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache

import torch

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: a // b if b else 0,
}
_LONGEST_SIZE = 100
LEADING = "..."


@dataclass(frozen=True)
class Pattern:
    """What `tensor` returns."""

    shape: str
    dtype: torch.dtype | None = None
    below: str | int | None = None
    between: tuple[float, float] | None = None
    offsets_to: str | None = None
    padding: int | None = None
    distinct: bool = False

    @property
    def sizes(self) -> list[str]:
        """One expression for each dimension, or `LEADING`."""
        return re.sub(r"\s*(\*|\+|-|//)\s*", r"\1", self.shape).replace(",", " ").split()

    @property
    def expressions(self) -> list[str]:
        limits = [each for each in (self.below, self.offsets_to) if isinstance(each, str)]
        return [each for each in (*self.sizes, *limits) if each != LEADING]

    def shape_at(self, sizes: Mapping[str, int], leading: Sequence[int]) -> list[int]:
        return [n for x in self.sizes for n in (leading if x == LEADING else [evaluate(x, sizes)])]

    def __repr__(self) -> str:
        given = ((each.name, getattr(self, each.name)) for each in fields(self)[1:])
        stated = ((name, x) for name, x in given if x is not None and x is not False)
        options = "".join(f", {name}={value!r}" for name, value in stated)
        options = re.sub(r"\binf\b(?!')", 'float("inf")', options)
        return f'conformance.tensor("{self.shape}"{options})'


@dataclass(frozen=True)
class Size:
    """What `size` returns."""

    expression: str

    def __repr__(self) -> str:
        return f'conformance.size("{self.expression}")'


def size(expression: str) -> Size:
    """An integer argument for `inputs=` that follows the sizes, such as `size("2*n")`."""
    if not isinstance(expression, str):
        raise TypeError(f'size: expression must be a string such as "2*n", not {expression!r}')
    names_in(expression, expression)
    return Size(expression)


def tensor(
    shape: str,
    *,
    dtype: torch.dtype | None = None,
    below: str | int | None = None,
    between: tuple[float, float] | None = None,
    offsets_to: str | None = None,
    padding: int | None = None,
    distinct: bool = False,
) -> Pattern:
    """A tensor for `inputs=`, where its pattern alone does not say enough.

    Args:
        shape: A size for each dimension, such as "b 2*n 16". A size is a name, a number, or an
            expression of those with `+`, `-`, `*` and `//`. "..." stands for any leading sizes.
        dtype: By default it is the case's own, and int64 with `below` or `offsets_to`.
        below: The tensor holds indices from 0 up to this size, which is not included.
        between: The least and the greatest value. Both occur.
        offsets_to: The tensor rises from 0 to this size, as cumulative sequence lengths do.
        padding: A value that some indices have instead, such as -100.
        distinct: No index occurs twice, as in a permutation or the slots that a kernel writes to.
    """
    if not isinstance(shape, str):
        raise TypeError(f'tensor: shape must be a string such as "m n", not {shape!r}')
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"tensor: dtype must be a torch.dtype, not {dtype!r}")
    if sum(each is not None for each in (below, between, offsets_to)) > 1:
        raise TypeError("tensor: give only one of below, between and offsets_to")
    for name, limit in (("below", below), ("offsets_to", offsets_to)):
        if limit is not None and type(limit) not in (str, int):
            raise TypeError(f'tensor: {name} must be a size such as "n" or 16, not {limit!r}')
        if limit is not None and dtype and (dtype.is_floating_point or dtype is torch.bool):
            raise ValueError(f"tensor: {name} needs an integer dtype, not {dtype}")
    if (padding is not None or distinct) and below is None:
        raise TypeError("tensor: padding and distinct go with below")
    if distinct and LEADING in shape:
        raise ValueError('tensor: distinct needs every size named, and not "..."')
    if between is not None:
        between = _checked_range(between)
    if below is not None or offsets_to is not None:
        dtype = dtype or torch.int64
    limit = None if offsets_to is None else str(offsets_to)
    pattern = Pattern(shape, dtype, below, between, limit, padding, distinct)
    for each in pattern.expressions:
        names_in(each, shape)
    return pattern


def _checked_range(between: object) -> tuple[float, float]:
    ends = between if isinstance(between, tuple | list) else ()
    if len(ends) != 2 or not all(isinstance(each, int | float) for each in ends):
        raise TypeError(f"tensor: between must be two numbers, not {between!r}")
    low, high = ends
    if not low <= high or (math.isinf(low) and low == high):
        raise ValueError(f"tensor: between is {between}, and must go from low to high")
    return low, high


def names_in(size: str, pattern: str = "") -> list[str]:
    try:
        nodes = list(ast.walk(_parsed(size)))
    except (SyntaxError, ValueError):
        nodes = [ast.Pass()]
    is_integer = all(type(n.value) is int for n in nodes if isinstance(n, ast.Constant))
    kinds = (ast.BinOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
    if not (is_integer and all(isinstance(node, kinds) for node in nodes)):
        raise ValueError(
            f'{size[:_LONGEST_SIZE]!r} in "{pattern[:_LONGEST_SIZE]}" is not a name, a number, '
            '"..." or an expression such as 2*n+1'
        )
    return [node.id.removeprefix("_") for node in nodes if isinstance(node, ast.Name)]


def evaluate(size: str | int, sizes: Mapping[str, int]) -> int:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id.removeprefix("_")] if isinstance(node, ast.Name) else node.value  # type: ignore[attr-defined]

    return size if isinstance(size, int) else max(value(_parsed(size)), 0)


@cache
def _parsed(size: str) -> ast.expr:
    """Names get a prefix, as one may be a word of Python's, such as `in`."""
    if len(size) > _LONGEST_SIZE:
        raise ValueError(size)
    return ast.parse(re.sub(r"\b(?=[A-Za-z_])", "_", size.strip()), mode="eval").body
