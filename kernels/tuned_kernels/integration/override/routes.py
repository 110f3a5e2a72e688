"""Every aten op that an operation has declared, with the call of ours that replaces it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tuned_kernels.runtime.registry import DECLARED
from tuned_kernels.runtime.route import Aten, Use


class Route(NamedTuple):
    """`name` is what reports call it. `operations` are those that `translate` may use."""

    name: str
    overload: str
    translate: Callable[..., Use]
    operations: tuple[str, ...]


def routes() -> Iterator[Route]:
    """Several operations may share an overload, as `conv1d` and `conv2d` do."""
    sharing: dict[Aten, list[str]] = {}
    for operation, declared in DECLARED.items():
        for aten in declared.routes:
            sharing.setdefault(aten, []).append(operation)
    for aten, operations in sharing.items():
        translate = aten.translate or partial(_unchanged, operations[0])
        route = Route(aten.name or operations[0], aten.overload, translate, tuple(operations))
        yield route
        if aten.in_place:
            name, dot, kind = aten.overload.partition(".")
            overload = f"{name}_{dot}{kind}"
            yield route._replace(overload=overload, translate=partial(_in_place, translate))


def _unchanged(operation: str, *args: Any, **kwargs: Any) -> Use:
    return Use(operation, args, kwargs)


def _in_place(translate: Callable[..., Use], target: Tensor, *args: Any, **kwargs: Any) -> Use:
    """PyTorch has raised the version where it wants to, so we write through another handle."""
    handle = target.data
    return translate(handle, *args, **kwargs, out=handle)._replace(finish=lambda result: target)
