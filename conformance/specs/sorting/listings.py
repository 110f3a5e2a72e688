"""Specs for the ops that list a row's elements in order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import satisfies
from conformance.comparison import equal_or_nan, require
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import ORDER_VALUES, bad_dim, huge_by_rows
from tuned_kernels.runtime.dtypes import REALS

COMPLEX_INPUT = Invalid(
    lambda draw: call(draw.tensor("input", (3, 4), torch.complex64), 1), RuntimeError, names="input"
)


def ascending(fill: values.Fill) -> Tensor:
    """Each element beats all before it, which is the worst case of a running threshold."""
    return fill.columns() * 200 // max(fill.width, 1) // 2


def rows_to_order(draw: Draw, *, empty_width: bool = True) -> tuple[Recipe, int]:
    """An input, and the dimension to order it along."""
    shape, dim = shapes.shape_and_dim(draw, empty_width=empty_width)
    kind = draw.choice("values", (*ORDER_VALUES, *[ascending] * draw.extended))
    return draw.tensor("input", shape, values=kind, along=dim, lead=True), dim


def require_places(input: Tensor, dim: int, values: Tensor, indices: Tensor) -> None:
    """Each index is a place in its row that holds its value."""
    inside = (indices >= 0) & (indices < input.shape[dim])
    require(inside, indices, "a place in the input", name="indices")
    require(
        equal_or_nan(input.gather(dim, indices), values),
        indices,
        "its value's place",
        name="indices",
    )


def stably_sorted(input: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    """PyTorch's radix sort on a GPU goes by the bits, so each NaN's sign is cleared first."""
    if input.is_cuda and input.is_floating_point():
        input = torch.where(input.isnan(), torch.nan, input)
    return torch.sort(input, dim=dim, descending=descending, stable=True)


def _sort_cases(draw: Draw) -> Arguments:
    input, dim = rows_to_order(draw)
    return call(input, dim=dim, descending=draw.flag("descending"), stable=True)


# A stable sort has one right answer, down to the sign of each zero.
_sort_spec = partial(
    built_in,
    cases=_sort_cases,
    dtypes=(*REALS, torch.bool),
    errors={"dim": bad_dim(), "complex": COMPLEX_INPUT},
    out=True,
    light=True,
)
_sort_spec("sort", reference=stably_sorted, baseline=torch.sort, huge={"rows": huge_by_rows(-1)})
_sort_spec(
    "argsort",
    reference=lambda *args, **kwargs: stably_sorted(*args, **kwargs).indices,
    baseline=torch.argsort,
    huge={"rows": huge_by_rows(-1)},
)


def _topk_cases(draw: Draw) -> Arguments:
    input, dim = rows_to_order(draw)
    width = shapes.size_at(input.shape, dim)
    k = draw.size("k", (2, 1, 3, 8, 17, 50, 64, 300, 5000), least=min(width, 1), most=width)
    options = {name: False for name in ("largest", "sorted") if draw.flag(f"not {name}", one_in=4)}
    return call(input, k, dim, **options)


def _is_a_top_k(
    got: Sequence[Tensor],
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> None:
    """Which of several equal elements is taken, and where it stands among them, is open."""
    input, values, indices = (torch.atleast_1d(each) for each in (input, *got))
    expected = stably_sorted(input, dim, largest).values.narrow(dim, 0, k)
    ordered = values if sorted else stably_sorted(values, dim, largest).values
    require(equal_or_nan(ordered, expected), ordered, "the value of that rank", name="values")

    require_places(input, dim, values, indices)
    uses = torch.zeros(input.shape, dtype=torch.int64, device=input.device)
    uses.scatter_add_(dim, indices, torch.ones_like(indices))
    require(uses.gather(dim, indices) == 1, indices, "a place of its own", name="indices")


def picked(indices: Tensor, input: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    kept = indices if indices.ndim == input.ndim else indices.unsqueeze(dim)
    return input.gather(dim, kept).reshape(indices.shape)


built_in(
    "topk",
    reference=torch.topk,
    picked=lambda indices, input, k, dim=-1, **order: picked(indices, input, dim),
    cases=_topk_cases,
    dtypes=REALS,
    judge=satisfies(_is_a_top_k),
    out=True,
    repeats=False,
    errors={
        "dim": bad_dim(1),
        "k too large": Invalid(
            lambda draw: call(draw.tensor("input", (3, 4), lead=True), 5, 1),
            RuntimeError,
            names="k",
        ),
    },
    huge={"rows": huge_by_rows(8, -1)},
    light=True,
)
