"""How an operation declares which of PyTorch's aten ops it can replace under `enable`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias


class Unsupported(Exception):
    """A call that none of ours is like. Its text is the reason that a report gives."""


class Use(NamedTuple):
    """A call of one of our operations. `finish` makes PyTorch's result of ours."""

    operation: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}
    finish: Callable[[Any], Any] | None = None


class Aten(NamedTuple):
    """An overload, such as "add.Tensor". Not every release of PyTorch needs to have it.

    translate: takes the overload's arguments, and returns a `Use` or raises `Unsupported`. Without
        it, the operation gets the arguments as PyTorch passes them.
    in_place: also replace the twin with an underscore, such as "add_.Tensor", by way of `out=`.
    name: what reports call it, if not by the operation's name.
    """

    overload: str
    translate: Callable[..., Use] | None = None
    in_place: bool = False
    name: str = ""


DeclaredRoutes: TypeAlias = str | Aten | list[str | Aten]
