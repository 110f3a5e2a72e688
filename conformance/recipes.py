"""A call's arguments as recipes: cheap to draw and to print, and the same on every device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from conformance.values import Values
from tuned_kernels._torch_compat import tree_leaves, tree_map
from tuned_kernels.runtime import dtypes
from tuned_kernels.tuning.workload import SparseEntry


@dataclass(frozen=True)
class Recipe:
    """A tensor. Its `values` take dimension `along` for their rows.

    A `lazy` one is a conjugated view if it is complex and a negated one otherwise. One that is
    `on_host` stays on the CPU, as a 0-d operand may. A `frozen` one never requires grad.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int
    values: Values
    along: int = -1
    lazy: bool = False
    on_host: bool = False
    frozen: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The number of elements in the storage."""
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.offset + (reach + 1 if self.numel else 0)

    def expanded(self, leading: Sequence[int]) -> Recipe:
        """This tensor, repeated along new leading dimensions."""
        strides = (*(0 for _ in leading), *self.strides)
        return replace(self, shape=(*leading, *self.shape), strides=strides)

    def __repr__(self) -> str:
        return self.name

    def describe(self) -> str:
        parts = [dtypes.name(self.dtype), f"shape {list(self.shape)}"]
        parts.append(f"strides {list(self.strides)}")
        if self.offset:
            parts.append(f"offset {self.offset}")
        if self.lazy:
            parts.append("conjugated view" if self.dtype.is_complex else "negated view")
        if self.on_host:
            parts.append("on the CPU")
        return ", ".join([*parts, f"values: {self.values.__name__.replace('_', ' ')}"])


@dataclass(frozen=True)
class Assembled:
    """An argument that `build` makes from others, such as a sparse tensor from its parts.

    `entry` is how a workload describes it.
    """

    build: Callable[..., object]
    parts: tuple[Any, ...]
    entry: SparseEntry | None = None

    def __repr__(self) -> str:
        return f"{self.build.__name__}({', '.join(map(repr, self.parts))})"


class _CaseDevice:
    def __repr__(self) -> str:
        return "device"


# Stands for the device that a case runs on, in a call that has no tensor to say so.
DEVICE = _CaseDevice()
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Arguments:
    """What an op is called with. Recipes may stand at any depth in lists and tuples.

    The op writes to `mutates`, if that is given, and returns it. Slices of the result along
    dimension 0 depend only on the same slices of `split`: a huge case is judged piece by piece.
    `takes_out` is false for a form that has no `out=`, of an op whose other forms do.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    mutates: Recipe | None = None
    split: tuple[Recipe, ...] = ()
    takes_out: bool = True

    @property
    def recipes(self) -> list[Recipe]:
        found: list[Recipe] = []
        for leaf in tree_leaves((self.args, dict(self.kwargs))):
            parts = leaf.parts if isinstance(leaf, Assembled) else (leaf,)
            found += [part for part in parts if isinstance(part, Recipe)]
        return list(dict.fromkeys(found))

    def made_with(
        self, make: Callable[[Recipe], object], device: torch.device = _CPU
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with `make(recipe)` in place of each recipe and `device` of `DEVICE`."""

        def made(leaf: object) -> object:
            if leaf is DEVICE:
                return device
            if isinstance(leaf, Assembled):
                return leaf.build(*map(made, leaf.parts))
            return make(leaf) if isinstance(leaf, Recipe) else leaf

        return tree_map(made, self.args), tree_map(made, dict(self.kwargs))

    def __str__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return ", ".join([*map(repr, self.args), *named])


def call(*args: Any, **kwargs: Any) -> Arguments:
    """The arguments of one case, written as the op would be called."""
    return Arguments(args, kwargs)
