"""What the specs of all reductions share: how their dimensions are drawn, and their errors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from conformance import shapes
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import bad_dim, some_values
from conformance.values import Values

Dims: TypeAlias = int | tuple[int, ...] | list[int] | None


def keepdim(draw: Draw) -> dict[str, bool]:
    return {"keepdim": True} if draw.flag("keepdim", one_in=4) else {}


def over_dims(
    kinds: Sequence[Values],
    options: Callable[[Draw], Mapping[str, Any]] = lambda draw: {},
    *,
    ours: Sequence[Values] = (),
    needs_elements: bool = False,
    needs_dim: bool = False,
) -> Cases:
    """Over one dimension, two, or all. Our own kernels also get all but one, and `ours`."""

    def cases(draw: Draw) -> Arguments:
        shape, dim = shapes.shape_and_dim(draw, empty_width=not needs_elements)
        kind = some_values(draw, kinds, ours)
        input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
        overs = ["one dim"] * 4
        if input.numel or not needs_elements:
            overs += ["everything", *["two dims"] * (len(shape) > 1)]
            overs += ["all but one dim"] * (draw.extended and len(shape) > 3)
        over = draw.choice("over", overs)
        if over == "everything":
            every = [tuple(range(len(shape))) or 0] * needs_dim
            return call(input, *every, **options(draw))
        if over == "one dim":
            return call(input, dim, **keepdim(draw), **options(draw))
        others = [n for n in range(len(shape)) if n != dim % len(shape)]
        second = draw.choice("second dim", others)
        more = [second] if over == "two dims" else [n for n in others if n != second]
        return call(input, (dim, *more), **keepdim(draw), **options(draw))

    return cases


def reduced_dims(input: Tensor, dim: Dims = None) -> tuple[int, ...]:
    rank = max(input.ndim, 1)
    listed = range(rank) if dim in (None, (), []) else [dim] if isinstance(dim, int) else dim
    return tuple(sorted(each % rank for each in listed))


def as_rows(input: Tensor, dim: Dims = None, *rest: Any, **others: Any) -> Tensor:
    """A row for each of a reduction's results, in their order."""
    input, dims = torch.atleast_1d(input), reduced_dims(input, dim)
    kept = [each for each in range(input.ndim) if each not in dims]
    sizes = (torch.Size(input.shape[each] for each in part).numel() for part in (kept, dims))
    return input.permute(*kept, *dims).reshape(*sizes)


def as_results(of_rows: Tensor, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """One value for each of `as_rows`, in the shape of a reduction's result."""
    return of_rows.reshape(input.new_empty(input.shape, device="meta").sum(dim, keepdim).shape)


def reduction(name: str, errors: Mapping[str, Invalid] | None = None, **fields: Any) -> None:
    fields = {"out": True, "light": True, **fields}
    built_in(name, errors={"dim": bad_dim(), **(errors or {})}, **fields)


def bad_dtype(dtype: torch.dtype, *args: Any, error: type[Exception] = RuntimeError) -> Invalid:
    return Invalid(
        lambda draw: call(draw.tensor("input", (3, 4), dtype, lead=True), *args),
        error,
        names="input",
    )
